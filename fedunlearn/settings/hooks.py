"""The `[hooks]` settings. They are the server's alone, and no site is sent them."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from fedunlearn.core.section import MAY_CHANGE, Location, Section, Text
from fedunlearn.settings.data import is_function

FROM_ENVIRONMENT = "env:"


def check_url(url: str) -> None:
    """Raise `ValueError` for a URL that events may not be sent to. The error never quotes it."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s\\]", url):
        raise ValueError(
            f"the webhook must be an https:// URL, or {FROM_ENVIRONMENT}NAME for a variable that holds one"
        )
    if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        raise ValueError("a webhook on another machine needs https://, as receipts would cross the network in clear")


def is_loopback(host: str) -> bool:
    """Say whether a host is this machine, without asking any name server.

    >>> is_loopback("::1"), is_loopback("localhost"), is_loopback("127.0.0.1.example.org")
    (True, True, False)
    """
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _webhook(url: str | None) -> str | None:
    if url and not re.fullmatch(rf"{FROM_ENVIRONMENT}\w+", url):
        check_url(url)
        if (parts := urlsplit(url)).query or "@" in parts.netloc:
            raise ValueError(
                "a URL with a password or a query may hold a secret, and settings are stored. Put it in a variable, "
                f'and set the webhook to "{FROM_ENVIRONMENT}NAME"'
            )
    return url


def _callback(name: str | None) -> str | None:
    if name and (not is_function(name) or name.startswith("__main__:")):
        raise ValueError('name a function that another process can import, as "module:function"')
    return name


class HookSettings(Section):
    callback: Annotated[Text, AfterValidator(_callback), MAY_CHANGE] = None
    webhook: Annotated[Text, AfterValidator(_webhook), MAY_CHANGE] = None
    secret_file: Annotated[Location, MAY_CHANGE] = None
    tensorboard: Annotated[bool, MAY_CHANGE] = False
    wait: Annotated[float, MAY_CHANGE] = Field(10.0, ge=0, le=1e6)
