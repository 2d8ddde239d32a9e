"""Every setting, with its default and its limits."""

from typing import Any, Literal

from pydantic import Field

from fedunlearn.data.settings import Data
from fedunlearn.errors import Refused
from fedunlearn.fedup.settings import FedUP
from fedunlearn.models.settings import Model
from fedunlearn.purge.settings import Purge
from fedunlearn.settings.section import Section

CurvatureMode = Literal["secant", "ggn", "diag", "low_rank", "exact"]


class Local(Section):
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(32, ge=1)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(0.05, gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)


class Log(Section):
    precision: Literal["int8", "float32"] = "int8"
    window: int = Field(0, ge=0)


class LMCleaner(Section):
    curvature: CurvatureMode = "secant"
    rows: str = ""
    damping: float = Field(0.0, ge=0)
    horizon: int = Field(0, ge=0)


class Scenario(Section):
    name: Literal["none", "backdoor", "label-flip", "own-class"] = "none"
    client: str = "3"
    share: float = Field(0.5, gt=0, le=1)
    label: str = ""


class Settings(Section):
    seed: int = Field(0, ge=0)
    strategy: Literal["fedavg", "purge"] = "fedavg"
    rounds: int = Field(30, ge=1)
    fraction: float = Field(1.0, gt=0, le=1)
    exclude: str = ""
    exclude_samples: str = ""
    exclude_transfer_rows: str = ""
    exclude_classes: str = ""
    serve: str = ""
    serve_certificate: str = ""
    serve_key: str = ""
    timeout: float = Field(600.0, gt=0, le=1e6)
    threads: int = Field(1, ge=1, le=1024)
    device: Literal["cpu", "cuda"] = "cpu"
    data: Data = Data()
    model: Model = Model()
    local: Local = Local()
    log: Log = Log()
    lmcleaner: LMCleaner = LMCleaner()
    fedup: FedUP = FedUP()
    purge: Purge = Purge()
    scenario: Scenario = Scenario()

    def dotted(self) -> dict[str, Any]:
        """The settings under the keys that users type."""
        return flatten(self.model_dump())


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> flatten({"seed": 1, "local": {"lr": 0.1}})
    {'seed': 1, 'local.lr': 0.1}
    """
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def comma_list(text: str) -> list[str]:
    """
    >>> comma_list("3, St. Mary's,")
    ['3', "St. Mary's"]
    """
    return [item.strip() for item in text.split(",") if item.strip()]


def sample_files(text: str) -> list[tuple[str, str]]:
    """
    >>> sample_files("3:rows.txt, 4:more.txt")
    [('3', 'rows.txt'), ('4', 'more.txt')]
    """
    pairs = [item.partition(":")[::2] for item in comma_list(text)]
    if not all(client and file for client, file in pairs):
        raise Refused(f'exclude-samples takes "CLIENT:FILE", separated by commas, not "{text}".')
    return pairs
