"""What FedUP keeps in a run's store.

`suppression/…` marks one part of a request as in force, and goes when that part is restored or erased.
`centroids/CLIENT` is a release, `spend/CLIENT` the client's total, and `filter/0` serves all suppressions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from fedunlearn.methods.fedup.filter import Filtered
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import Artefact


@dataclass(frozen=True)
class Suppressions:
    folder: RunFolder
    rounds: int

    @cached_property
    def marks(self) -> list[Artefact]:
        return self.folder.store.all("suppression")

    @cached_property
    def filter(self) -> Artefact | None:
        """The filter, unless the model has been trained on since, which changes the features that it knows."""
        stored = self.folder.store.get("filter", 0)
        return stored if stored and stored.notes["round"] == self.rounds else None

    def label(self, mark: Artefact) -> str | None:
        """Find the class that a mark is for. Its place in the class list can change, so that is not stored."""
        return self.folder.requests.get(mark.notes["request"]).target.label

    def classes(self, marks: Sequence[Artefact]) -> tuple[int, ...]:
        return self.folder.config.data.positions(filter(None, map(self.label, marks))) if marks else ()

    @cached_property
    def hidden(self) -> list[int]:
        return sorted({*self.classes(self.marks), *(self.filter.notes["classes"] if self.filter else ())})

    @property
    def stale(self) -> list[str]:
        """The requests that need a filter and have none. A class needs none: its mask works on any model."""
        served = self.filter.notes["requests"] if self.filter else []
        return sorted({mark.notes["request"] for mark in self.marks if not self.label(mark)}.difference(served))


class Overlay:
    """The filter and the mask that the served model has, read from the store at once."""

    def __init__(self, folder: RunFolder, rounds: int) -> None:
        live, classes = Suppressions(folder, rounds), folder.config.data.classes
        self._database = folder.database
        self._split = live.filter.notes["split"] if live.filter else None
        self.tensors = folder.store.read(live.filter) if live.filter else {}
        if self.tensors or live.hidden:
            self.tensors["hidden"] = torch.tensor([c in live.hidden for c in range(len(classes))])
        requests = (mark.notes["request"] for mark in live.marks)
        details = {
            "suppressions": {request: "stale" if request in live.stale else "live" for request in requests},
            "hidden_classes": [classes[position] for position in live.hidden],
            "epsilon_spent": {record.key: record.notes["epsilon"] for record in folder.store.all("spend")},
        }
        self.details = {name: value for name, value in details.items() if value}

    def on(self, base: nn.Module) -> nn.Module:
        with self._database.reading():
            return Filtered(base, self.tensors, self._split).eval()
