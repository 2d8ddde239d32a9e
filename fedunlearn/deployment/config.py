"""The TOML files that describe a deployment's server and each of its sites."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, Field, IPvAnyAddress, ValidationError

from fedunlearn.core.section import Count, Section
from fedunlearn.deployment import keys
from fedunlearn.errors import Refused, first_problem
from fedunlearn.storage import disk
from fedunlearn.storage.request import Id

Port = Annotated[int, Field(ge=1, le=65535)]
PublicKey = Annotated[str, AfterValidator(keys.canonical)]


class Config(Section):
    @classmethod
    def checked(cls, origin: object, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise Refused(f"{origin}: {first_problem(error.errors())}.") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.checked(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except ValueError as error:
            raise Refused(f"{path} is not valid TOML: {error}.") from None

    def write(self, path: Path) -> None:
        disk.write(path, tomli_w.dumps(self.model_dump(mode="json", exclude_none=True)).encode())


class ServerConfig(Config):
    hosts: tuple[str, ...] = Field(min_length=1)
    """The names on the certificate. Sites call the first."""
    listen: IPvAnyAddress
    port: Port
    min_sites: Count = None
    sites: dict[Id, PublicKey] = Field(default_factory=dict)
    """Each client id's public key."""

    def quorum(self, sites: int, begun: bool) -> int:
        """Say how many of `sites` must be online to train. Unless it is set: all to begin, and most to go on."""
        return min(self.min_sites or (sites // 2 + 1 if begun else sites), sites)


class SiteConfig(Config):
    client_id: Id
    server: str
    public_key: PublicKey
    runs: tuple[str, ...]
    """The models and functions that the site will run, besides the built-in ones."""


class PrivacyLimits(Config):
    """A site's own limits on its privacy loss. They are in no bundle, since the server's operator makes those."""

    privacy_budget: float = Field(gt=0)
    privacy_epsilon: float = Field(gt=0)
    privacy_delta: float = Field(gt=0, lt=1)
    private_only: bool = False


def address(host: object, port: int) -> str:
    """Join a host and a port, with brackets around an IPv6 address.

    >>> address("fl.example.org", 9092), address("::1", 9092)
    ('fl.example.org:9092', '[::1]:9092')
    """
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
