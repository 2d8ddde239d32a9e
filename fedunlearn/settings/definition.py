"""Every setting, with its default and its limits."""

import csv
from typing import Any, Literal

from pydantic import Field

from fedunlearn.data.settings import Data
from fedunlearn.draws import seed_for
from fedunlearn.errors import Refused
from fedunlearn.fedup.settings import FedUP
from fedunlearn.models.settings import Model
from fedunlearn.purge.settings import Purge
from fedunlearn.settings.section import Section

CurvatureMode = Literal["probe", "secant", "ggn", "diag", "low_rank", "exact"]


class Local(Section):
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(32, ge=1)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(0.05, gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    loss: str = ""
    train: str = ""


class Server(Section):
    lr: float = Field(0.0, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(1e-3, gt=0)
    trim: float = Field(0.2, ge=0, le=0.5)
    mu: float = Field(0.01, ge=0)


class Log(Section):
    precision: Literal["int8", "float32", "none"] = "int8"
    window: int = Field(0, ge=0)


class LMCleaner(Section):
    curvature: CurvatureMode = "probe"
    rows: str = ""
    damping: float = Field(0.0, ge=0)
    horizon: int = Field(0, ge=0)


class Scenario(Section):
    name: Literal["none", "backdoor", "rows", "label-flip", "class", "own-class"] = "none"
    client: str = "3"
    share: float = Field(0.5, gt=0, le=1)
    label: str = ""


class Settings(Section):
    seed: int = Field(0, ge=0)
    order_seed: int = Field(0, ge=0)
    init_seed: int = Field(0, ge=0)
    strategy: Literal["fedavg", "fedavgm", "fedadam", "fedprox", "fedmedian", "fedtrimmedavg", "purge"] = "fedavg"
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
    workers: int = Field(0, ge=0, le=10_000)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    data: Data = Data()
    model: Model = Model()
    local: Local = Local()
    server: Server = Server()
    log: Log = Log()
    lmcleaner: LMCleaner = LMCleaner()
    fedup: FedUP = FedUP()
    purge: Purge = Purge()
    scenario: Scenario = Scenario()

    @property
    def batch_seed(self) -> int:
        """What shuffling and dropout depend on."""
        return seed_for(self.seed, self.order_seed) if self.order_seed else self.seed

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
    >>> comma_list('"Paris, Texas", 4')
    ['Paris, Texas', '4']
    """
    return [
        item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row if item.strip()
    ]


def sample_files(text: str) -> list[tuple[str, str]]:
    """
    >>> sample_files("3:rows.txt, 4:more.txt")
    [('3', 'rows.txt'), ('4', 'more.txt')]
    """
    pairs = [item.partition(":")[::2] for item in comma_list(text)]
    if not all(client and file for client, file in pairs):
        raise Refused(f'exclude-samples takes "CLIENT:FILE", separated by commas, not "{text}".')
    return pairs
