"""Something for a simulated client to teach the model, so that forgetting it can be seen."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedunlearn import draws
from fedunlearn.data.rows import Rows
from fedunlearn.data.schema import Schema
from fedunlearn.models.cnn import channels_last
from fedunlearn.settings.definition import Settings


@dataclass(frozen=True)
class Backdoor:
    """One client stamps a share of its rows and gives them one label, so that the stamp comes to mean it."""

    settings: Settings
    schema: Schema

    @property
    def label(self) -> int:
        return self.schema.class_index(self.settings.scenario.label or self.schema.classes[0])

    def plant(self, rows: Rows) -> Rows:
        chosen = draws.order(rows.keys, self.settings.seed, "backdoor")[
            : round(self.settings.scenario.share * len(rows))
        ]
        x, y, index = rows.x.clone(), rows.y.clone(), torch.from_numpy(chosen)
        x[index], y[index] = stamp(x[index]), self.label
        return replace(rows, x=x, y=y)

    def triggered(self, test: Rows) -> Rows:
        """Stamped test rows of the other classes, labelled as the attacker wishes. Accuracy on them is success."""
        others = test.without((), [self.label])
        return replace(others, x=stamp(others.x), y=torch.full_like(others.y, self.label))


def stamp(x: Tensor) -> Tensor:
    """Set a corner of each image, or the first four values of any other row, to 1."""
    x = x.clone()
    image = x.movedim(-1, 1) if channels_last(tuple(x.shape[1:])) else x
    if image.dim() > 2:
        side = max(2, min(image.shape[-2:]) // 7)
        image[..., :side, :side] = 1
    else:
        image[..., :4] = 1
    return x


def apply(settings: Settings, schema: Schema, client: str, rows: Rows) -> Rows:
    """A client's training rows under the run's scenario."""
    if settings.scenario.name == "backdoor" and client == settings.scenario.client:
        return Backdoor(settings, schema).plant(rows)
    return rows
