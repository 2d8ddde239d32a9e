"""What FedUP keeps in a run's store.

`suppression/…` marks one part of a request as in force, and goes when that part is restored or erased.
`centroids/CLIENT` is a release, `spend/CLIENT` the client's total, and `filter/0` serves all suppressions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.store import Artefact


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
        """The class that a mark is for. Its place in the class list can change, so that is not stored."""
        return self.folder.requests.get(mark.notes["request"]).target.label

    def classes(self, marks: Sequence[Artefact]) -> tuple[int, ...]:
        return self.folder.brief.data.positions(filter(None, map(self.label, marks))) if marks else ()

    @cached_property
    def hidden(self) -> list[int]:
        return sorted({*self.classes(self.marks), *(self.filter.notes["classes"] if self.filter else ())})

    @property
    def stale(self) -> list[str]:
        """Requests that need a filter and have none. A class needs none: its mask holds on any model."""
        served = self.filter.notes["requests"] if self.filter else []
        return sorted({mark.notes["request"] for mark in self.marks if not self.label(mark)}.difference(served))
