"""How a task's targets are described by each party, agreed on, and encoded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core.schema import Label, Schema
from fedunlearn.core.task_names import TaskName, task_class
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Table

UNLISTED = -1
"""It fills the target of a row that has a label which is not in the class list."""


class Targets(ABC):
    """The defaults are those of a task with no class list, and nothing else to agree on."""

    lists_classes: ClassVar[bool] = False

    def refuse_doubts(self, tables: Sequence[Table], settings: Settings) -> None:  # noqa: B027
        """Refuse to start a run on targets that seem to be meant in another way. No table is empty."""

    def labels(self, table: Table) -> Sequence[Label]:
        """List the labels that occur in a table, which is not empty."""
        return ()

    def classes(self, table: Table, settings: Settings) -> Sequence[Label]:
        """List the labels that a party tells the server, refusing any that seem to be something else."""
        return self.labels(table)

    def describe(self, inputs: Schema, table: Table, settings: Settings) -> Schema:
        """Add whatever else a party tells the server to the description of its inputs."""
        return inputs

    def agree(self, agreed: Schema, parts: Sequence[tuple[str, Schema]], settings: Settings) -> Schema:
        """Complete a schema whose inputs and classes are agreed, from each named party's description."""
        return agreed

    @abstractmethod
    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        """Give each row's target as the loss takes it. The table may be empty."""

    def unlisted(self, y: NDArray[Any]) -> NDArray[np.bool_]:
        """Mark the encoded rows that have a label which is not in the class list."""
        return np.asarray((y == UNLISTED).any(tuple(range(1, y.ndim))) & self.lists_classes)

    def strata(self, table: Table) -> NDArray[Any]:
        """Number the groups of rows that a Dirichlet partition shares out unevenly."""
        return np.zeros(len(table), np.intp)


def targets_of(task: TaskName) -> Targets:
    return cast(Targets, task_class(task).targets)
