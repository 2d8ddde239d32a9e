"""Something for one simulated client to teach the model, so that forgetting it can be seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.rows import Rows, joined
from fedunlearn.core.schema import Schema, channels_last
from fedunlearn.core.task import task_of
from fedunlearn.data.source import Source
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.request import Target

PartitionRows = Callable[[str], Rows]
"""A client's rows as the partition gave them."""


@dataclass(frozen=True)
class Scenario:
    """An ordinary client, which teaches nothing of its own."""

    settings: Settings
    schema: Schema
    needs_classes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.needs_classes:
            self.schema.require_classifier(f'the scenario "{self.settings.scenario.name}", unlike "biased",')

    @property
    def label(self) -> int:
        return self.schema.class_index(self.settings.scenario.label or self.schema.classes[0])

    def rows(self, client: str, rows_of: PartitionRows) -> Rows:
        """Give what a client trains on."""
        rows = rows_of(client)
        return self.taught(rows) if client == self.settings.scenario.client else rows

    def target(self, source: Source) -> Target:
        """Say what a comparison forgets."""
        return Target(clients=[self.settings.scenario.client])

    def taught(self, rows: Rows) -> Rows:
        return rows

    def probe(self, test: Rows) -> Rows | None:
        """Make rows on which a model's accuracy is how much it has learnt from the client: the audit's "lesson"."""
        return None

    def chosen(self, rows: Rows) -> NDArray[np.intp]:
        """Pick the positions of the rows that the client tampers with."""
        count = round(self.settings.scenario.share * len(rows))
        return seeding.order(rows.keys, self.settings.seed, "backdoor")[:count]


class Biased(Scenario):
    """The client records a share of its targets with a bias, which each task defines."""

    def taught(self, rows: Rows) -> Rows:
        y, index = rows.y.clone(), torch.from_numpy(self.chosen(rows))
        y[index] = task_of(self.schema).biased(y[index])
        return replace(rows, y=y)


class Backdoor(Scenario):
    """The client stamps a share of its rows and gives them one label, so that the stamp comes to mean it."""

    needs_classes = True

    def taught(self, rows: Rows) -> Rows:
        x, y, index = rows.x[:].clone(), rows.y.clone(), torch.from_numpy(self.chosen(rows))
        x[index], y[index] = stamp(x[index]), self.label
        return replace(rows, x=x, y=y)

    def probe(self, test: Rows) -> Rows:
        others = test.without((), [self.label])
        return replace(others, x=stamp(others.x[:]), y=torch.full_like(others.y, self.label))


class BackdooredRows(Backdoor):
    """The same backdoor, where only the stamped rows are forgotten and the client stays."""

    def target(self, source: Source) -> Target:
        client = self.settings.scenario.client
        rows = source.client_data(client, self.schema).train
        return Target(clients=[client], samples=rows.ids[self.chosen(rows)].tolist())


class WholeClass(Scenario):
    """Nobody misbehaves, and a class is forgotten."""

    needs_classes = True

    def target(self, source: Source) -> Target:
        return Target(label=str(self.schema.classes[self.label]))

    def probe(self, test: Rows) -> Rows:
        return test.take(test.y.numpy() == self.label)


class LabelFlip(Scenario):
    """The client gives each of its rows the next class's label."""

    needs_classes = True

    def taught(self, rows: Rows) -> Rows:
        return replace(rows, y=(rows.y + 1) % len(self.schema.classes))

    def probe(self, test: Rows) -> Rows:
        return self.taught(test)


class OwnClass(WholeClass):
    """The client holds every row of one class, besides its share of the others."""

    def rows(self, client: str, rows_of: PartitionRows) -> Rows:
        if not self.schema.source_sha256:
            raise Refused('the scenario "own-class" moves rows between clients, so it needs a source to split.')
        parts = [rows_of(client).without((), [self.label])]
        if client == self.settings.scenario.client:
            parts += [self.probe(rows_of(str(other))) for other in range(self.settings.data.clients)]
        return joined(parts)

    def target(self, source: Source) -> Target:
        return Scenario.target(self, source)


SCENARIOS = {
    "none": Scenario,
    "biased": Biased,
    "backdoor": Backdoor,
    "rows": BackdooredRows,
    "label-flip": LabelFlip,
    "class": WholeClass,
    "own-class": OwnClass,
}


def scenario(settings: Settings, schema: Schema) -> Scenario:
    return SCENARIOS[settings.scenario.name](settings, schema)


def stamp(x: Tensor) -> Tensor:
    """Set a corner of each image, or the first four values or tokens of any other row, to 1."""
    x = x.clone()
    image = x.movedim(-1, 1) if channels_last(tuple(x.shape[1:])) else x
    if image.dim() > 2:
        side = max(2, min(image.shape[-2:]) // 7)
        image[..., :side, :side] = 1
    else:
        image[..., :4] = 1
    return x
