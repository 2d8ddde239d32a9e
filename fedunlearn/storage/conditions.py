"""What equal bytes depend on besides the settings, as it was for a piece of stored work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

UNRECORDED = "not recorded"


@dataclass(frozen=True)
class Conditions:
    machines: frozenset[str] = frozenset()
    """The kinds of processor, with their versions of torch, that did the work."""
    absent: frozenset[str] = frozenset()
    """Clients that were picked, and had no part in it."""
    changed: Mapping[str, int] = field(default_factory=dict)
    """How many of each client's rows had been edited or lost since it first trained on them."""

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> Conditions:
        machines = frozenset(notes.get("machines", [UNRECORDED]))
        return cls(machines, frozenset(notes.get("absent", ())), notes.get("changed", {}))

    @classmethod
    def joined(cls, parts: Iterable[Conditions]) -> Conditions:
        machines, absent, changed = set[str](), set[str](), dict[str, int]()
        for part in parts:
            machines |= part.machines
            absent |= part.absent
            changed |= {client: max(rows, changed.get(client, 0)) for client, rows in part.changed.items()}
        return cls(frozenset(machines), frozenset(absent), changed)

    def __or__(self, other: Conditions) -> Conditions:
        return self.joined((self, other))

    @property
    def recorded(self) -> bool:
        return UNRECORDED not in self.machines

    def notes(self) -> dict[str, Any]:
        notes = {"absent": sorted(self.absent), "changed": dict(self.changed)}
        return {"machines": sorted(self.machines)} | {name: value for name, value in notes.items() if value}
