"""What every client is told about a run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationInfo, field_validator

from fedunlearn.core.layout import Layout
from fedunlearn.core.schema import Schema, Tokens
from fedunlearn.settings.definition import Settings
from fedunlearn.system import plugins

if TYPE_CHECKING:
    from torch import Tensor

    from fedunlearn.core.task import Task


class RunConfig(BaseModel, frozen=True):
    run: str
    """A random id, so that receipts and clients' own records cannot be taken for another run's."""
    settings: Settings
    home: Path
    data: Schema
    layout: Layout

    @field_validator("data")
    @classmethod
    def _with_the_model_s_processor(cls, data: Schema, info: ValidationInfo) -> Schema:
        """Take the tokenizer or image processor from where the model now is: it may have moved, or be a site's copy."""
        if "settings" not in info.data:
            return data
        name = info.data["settings"].model.pretrained
        if data.tokens and data.tokens.tokenizer:
            return data.model_copy(update={"tokens": Tokens(tokenizer=name)})
        return data.model_copy(update={"processor": name}) if data.processor else data

    @property
    def task(self) -> Task:
        from fedunlearn.core.task import task_of  # reading a run folder does not import torch

        return task_of(self.data)

    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Find the loss that the run trains with: the user's own, or else the task's."""
        return plugins.load(name, self.home) if (name := self.settings.local.loss) else self.task.loss
