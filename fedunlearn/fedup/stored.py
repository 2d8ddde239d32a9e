"""What FedUP keeps in a run's store.

`suppression/…` marks one part of a request as in force, and goes when that part is restored or erased.
`centroids/CLIENT` is a release, `spend/CLIENT` the client's total, and `filter/0` serves all suppressions.
"""

from dataclasses import dataclass
from functools import cached_property

from fedunlearn.ledger.store import Artefact, Store


@dataclass(frozen=True)
class Suppressions:
    store: Store
    rounds: int

    @cached_property
    def marks(self) -> list[Artefact]:
        return self.store.all("suppression")

    @cached_property
    def filter(self) -> Artefact | None:
        """The filter, unless the model has been trained on since, which changes the features that it knows."""
        stored = self.store.get("filter", 0)
        return stored if stored and stored.notes["round"] == self.rounds else None

    @property
    def hidden(self) -> list[int]:
        notes = [artefact.notes for artefact in (*self.marks, self.filter) if artefact]
        return sorted({position for note in notes for position in note["classes"]})

    @property
    def stale(self) -> list[str]:
        """Requests that need a filter and have none. A class needs none: its mask holds on any model."""
        served = self.filter.notes["requests"] if self.filter else []
        return sorted({mark.notes["request"] for mark in self.marks if not mark.notes["classes"]}.difference(served))
