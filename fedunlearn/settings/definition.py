"""Every setting, with its default and its limits."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from fedunlearn.core.optimizer_settings import Local, Server
from fedunlearn.core.privacy_settings import Privacy
from fedunlearn.core.section import EMPTY, MAY_CHANGE, Count, Location, Names, Section, Text
from fedunlearn.core.seeding import seed_for
from fedunlearn.core.task_names import DEFAULT_TASK, TaskName
from fedunlearn.errors import Refused
from fedunlearn.methods.table import STRATEGIES, MethodSettings
from fedunlearn.settings import language_model
from fedunlearn.settings.data import Data
from fedunlearn.settings.hooks import HookSettings
from fedunlearn.settings.model import Model


class Log(Section):
    precision: Literal["int8", "float32", "none"] = "int8"
    window: Count = None


class ScenarioSettings(Section):
    name: Literal["none", "biased", "backdoor", "rows", "label-flip", "class", "own-class"] = "none"
    client: str = "3"
    share: float = Field(0.5, gt=0, le=1)
    label: Text = None


class Settings(MethodSettings):
    task: Annotated[TaskName | None, EMPTY] = None
    """Unset, it is classification, and labels that look like another task's are refused."""
    seed: int = Field(0, ge=0)
    order_seed: int = Field(0, ge=0)
    init_seed: int = Field(0, ge=0)
    rounds: Annotated[int, MAY_CHANGE] = Field(30, ge=1)
    fraction: float = Field(1.0, gt=0, le=1)
    exclude: Names = ()
    exclude_samples: Names = ()
    """Each is "CLIENT:FILE"."""
    exclude_subjects: Location = None
    exclude_transfer_rows: Location = None
    exclude_classes: Names = ()
    serve: Annotated[Text, MAY_CHANGE] = None
    serve_certificate: Annotated[Location, MAY_CHANGE] = None
    serve_key: Annotated[Location, MAY_CHANGE] = None
    timeout: Annotated[float, MAY_CHANGE] = Field(600.0, gt=0, le=1e6)
    threads: int = Field(1, ge=1, le=1024)
    workers: Annotated[Count, MAY_CHANGE] = Field(None, le=10_000)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    data: Data = Field(Data(), validate_default=True)
    model: Model = Field(Model(), validate_default=True)
    local: Local = Local()
    privacy: Privacy = Privacy()
    server: Server = Server()
    log: Log = Log()
    hooks: HookSettings = HookSettings()
    scenario: ScenarioSettings = ScenarioSettings()

    @field_validator("data")
    @classmethod
    def _data_for_the_task(cls, data: Data, info: ValidationInfo) -> Data:
        return language_model.its_data(data, info.data.get("task"))

    @field_validator("model")
    @classmethod
    def _model_for_the_task(cls, model: Model, info: ValidationInfo) -> Model:
        return language_model.its_model(model, info.data.get("task"))

    @field_validator("privacy")
    @classmethod
    def _covers_training(cls, privacy: Privacy, info: ValidationInfo) -> Privacy:
        if privacy.noise and (strategy := info.data.get("strategy")) in STRATEGIES:
            raise ValueError(f'strategy = "{strategy}" trains in its own way, which no noise covers')
        if privacy.noise and info.data.get("local", Local()).train:
            raise ValueError("local.train replaces the training that would be private. Use local.loss, or leave it out")
        return privacy

    @property
    def task_name(self) -> TaskName:
        return self.task or DEFAULT_TASK

    @property
    def batch_seed(self) -> int:
        """The seed of shuffling and dropout."""
        return seed_for(self.seed, self.order_seed) if self.order_seed else self.seed

    @property
    def site_code(self) -> set[str]:
        """The names of all the models and functions that a client may have to run."""
        return set(filter(None, (self.model.name, self.local.loss, self.local.train, *self.method_code)))

    @property
    def sample_files(self) -> list[tuple[str, str]]:
        """The clients and the files that `exclude-samples` names.

        >>> Settings(**{"exclude-samples": "3:rows.txt, 4:more.txt"}).sample_files
        [('3', 'rows.txt'), ('4', 'more.txt')]
        """
        pairs = [item.partition(":")[::2] for item in self.exclude_samples]
        if not all(client and file for client, file in pairs):
            raise Refused(f'exclude-samples takes a list of "CLIENT:FILE", not "{",".join(self.exclude_samples)}".')
        return pairs

    def dotted(self) -> dict[str, Any]:
        """Give the settings under the keys that users type."""
        return dotted(self.model_dump())


def dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables to dotted keys.

    >>> dotted({"seed": 1, "local": {"lr": 0.1}})
    {'seed': 1, 'local.lr': 0.1}
    """
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def marked(mark: object, section: type[Section] = Settings) -> Iterator[str]:
    """List the dotted keys of the settings that have a mark."""
    for info in section.model_fields.values():
        if isinstance(info.default, Section):
            yield from (f"{info.alias}.{key}" for key in marked(mark, type(info.default)))
        elif mark in info.metadata:
            yield str(info.alias)
