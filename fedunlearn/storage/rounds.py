"""The round log: `checkpoint/t` is the model after round `t`, and `updates/t` is what led to it."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.failures import Failure
from fedunlearn.core.tensors import from_bytes
from fedunlearn.core.trajectory import Aggregator, ClientStats, Cohort, TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.aggregators import aggregator
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.quantised import StoredUpdates, quantise, stored_bytes
from fedunlearn.storage.store import Artefact, Staged, client_source
from fedunlearn.system import compute


@dataclass(frozen=True)
class Shifted:
    """The clients whose data a corrected round's updates contain. Each update is a real one plus a common shift."""

    probers: frozenset[str] = frozenset()
    """The clients whose responses are in that shift."""
    apart: frozenset[str] = frozenset()
    """Clients whose updates lack some of it, as they ran the round again themselves."""
    owed: bool = False
    """Whether it still holds data that has since been erased."""

    def probed_by(self, rounds: Mapping[str, range], number: int) -> frozenset[str]:
        """Find the probers of round `number` whose range had begun. A response may be used again in any later round."""
        return frozenset(client for client in self.probers if client in rounds and rounds[client].start <= number)

    def notes(self) -> dict[str, Any]:
        notes = {"probers": sorted(self.probers), "apart": sorted(self.apart), "owed": self.owed}
        return {name: value for name, value in notes.items() if value}


@dataclass(frozen=True)
class Round:
    number: int
    cohort: Cohort
    updates: Tensor
    end: TrainState
    failed: Mapping[str, Failure] = field(default_factory=dict)
    """Why each client that was asked gave no usable update."""
    conditions: Conditions = field(default_factory=Conditions)
    shifted: Shifted = field(default_factory=Shifted)
    exchange: bytes = b""
    """What a wrapped app's messages held besides the model and the updates."""


class RoundLog:
    def __init__(self, folder: RunFolder, device: torch.device | None = None) -> None:
        self._store, self.settings, self.layout = folder.store, folder.settings, folder.config.layout
        self._database, self.device = folder.database, device or torch.device("cpu")

    @property
    def rounds(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM artefacts WHERE kind = 'updates'")[0][0])

    @property
    def oldest(self) -> int:
        """The first round whose updates are still stored."""
        return self._oldest(self.rounds)

    def cohort(self, number: int) -> Cohort:
        return {client: ClientStats(*share) for client, share in self._artefact("updates", number).notes.items()}

    def updates(self, number: int) -> StoredUpdates:
        return StoredUpdates(self._store.read(self._artefact("updates", number)), self.layout, self.device)

    def checkpoint(self, number: int) -> TrainState:
        stored = self._store.read(self._artefact("checkpoint", number))
        tensors = {name: tensor.to(self.device) for name, tensor in stored.items()}
        return TrainState(tensors.pop("weights"), tensors)

    def kept(self, rounds: int) -> int:
        """Count how many of a run's rounds are stored."""
        return rounds + 1 - self._oldest(rounds)

    def round_bytes(self, clients: int) -> int:
        """Estimate what a round like the last takes on disk."""
        last = self.checkpoint(self.rounds)
        update = 4 * self.layout.size if self.settings.log.precision == "float32" else stored_bytes(self.layout)
        return clients * update + sum(tensor.nbytes for tensor in _tensors(last).values())

    def rounds_of(self, clients: Iterable[str]) -> list[int]:
        names = {name for client in clients for name in self._store.made_from(client_source(client))}
        return sorted(int(name.removeprefix("updates/")) for name in names if name.startswith("updates/"))

    def rounds_within(self, rounds: Mapping[str, range]) -> list[int]:
        """List the rounds that have the update of a client within that client's range."""
        return sorted({t for client, own in rounds.items() for t in self.rounds_of([client]) if t in own})

    def rounds_containing(self, rounds: Mapping[str, range]) -> list[int]:
        """List those rounds, and any with these clients' probes. One that leaves mid-erasure may have only probes."""
        corrected = range(max(self.last_exact(self.rounds) + 1, self.oldest), self.rounds + 1)
        probed = (number for number in corrected if self.shifted(number).probed_by(rounds, number))
        return sorted({*self.rounds_within(rounds), *probed})

    def spans(self, rounds: range) -> dict[str, range]:
        """Find, for each client in these rounds, the range from the first that it answered in to the last."""
        spans: dict[str, range] = {}
        for number in rounds:
            spans |= {c: range(spans[c].start if c in spans else number, number + 1) for c in self.cohort(number)}
        return spans

    def is_exact(self, number: int) -> bool:
        """Say whether a checkpoint came from real rounds alone, with no correction before it."""
        return bool(self._artefact("checkpoint", number).notes["exact"])

    def conditions(self) -> list[Conditions]:
        """Read the conditions of each checkpoint, from the initial one."""
        return [self._conditions(number) for number in range(self.rounds + 1)]

    def shifted(self, number: int) -> Shifted:
        notes = self._artefact("checkpoint", number).notes
        return Shifted(frozenset(notes.get("probers", ())), frozenset(notes.get("apart", ())), "owed" in notes)

    def last_exact(self, at_most: int) -> int:
        """Find the latest exact checkpoint that is still stored. The initial model always is."""
        return next((t for t in range(at_most, max(self.oldest - 2, 0), -1) if self.is_exact(t)), 0)

    def stage_start(self, start: TrainState, frozen: Mapping[str, Tensor]) -> list[Staged]:
        return [
            self._store.stage("frozen", 0, {name: tensor.clone() for name, tensor in frozen.items()}),
            self._store.stage("checkpoint", 0, _tensors(start), notes={"exact": True} | self._here().notes()),
        ]

    def stage(self, done: Round, exact: bool) -> list[Staged]:
        """Write a new or rewritten round. One that has already left the window keeps its records alone."""
        number, oldest = done.number, self._oldest(max(self.rounds, done.number))
        before, conditions = f"checkpoint/{number - 1}", done.conditions | self._here()
        if number <= self.rounds:  # who was picked outlasts every rewrite
            conditions |= Conditions(absent=self._conditions(number).absent)
        conditions = dataclasses.replace(conditions, absent=conditions.absent.difference(done.cohort))
        stats = {client: dataclasses.astuple(own) for client, own in done.cohort.items()}
        encoded = self.encode(done) if number >= oldest else None
        updates = self._store.stage("updates", number, encoded, [before, *map(client_source, done.cohort)], stats)
        notes = {"exact": exact} | conditions.notes() | done.shifted.notes()
        end = _tensors(done.end) if number >= oldest - 1 else None
        staged = [updates, self._store.stage("checkpoint", number, end, [before, updates.artefact.name], notes)]
        for client, failure in done.failed.items():
            if client not in done.cohort:
                notes = {"round": number, "client": client, "reason": failure.reason}
                staged.append(self._store.stage("dropped", f"{number}/{client}", None, [client_source(client)], notes))
        return staged

    def stage_result(self, result: TrainState) -> Staged:
        """Stage other weights in place of the last checkpoint, made from all that it was made from."""
        number = self.rounds
        sources = [f"checkpoint/{number - 1}", f"updates/{number}"]
        return self._store.stage("checkpoint", number, _tensors(result), sources, {"exact": False})

    def aggregator(self, cohort: Cohort) -> Aggregator:
        return aggregator(self.settings.strategy, self.settings.server, self.layout, cohort)

    def trim(self) -> None:
        """Let go of the round that the latest one pushed out of the window."""
        self._store.expire("updates", self.oldest - 1)
        if self.oldest > 2:
            self._store.expire("checkpoint", self.oldest - 2)

    def _oldest(self, rounds: int) -> int:
        if self.settings.log.precision == "none":
            return rounds + 1
        return max(1, rounds - self.settings.log.window + 1) if self.settings.log.window else 1

    def encode(self, done: Round) -> dict[str, Tensor]:
        exchange = {"exchange": from_bytes(done.exchange)} if done.exchange else {}
        if self.settings.log.precision == "float32":
            return {"values": done.updates} | exchange
        # Seeded by the cohort too, so that the errors of successive rewrites are independent.
        rng = seeding.generator(self.settings.seed, "rounding", done.number, *done.cohort)
        return quantise(done.updates, self.layout, rng) | exchange

    def _conditions(self, number: int) -> Conditions:
        if (recorded := Conditions.of(self._artefact("checkpoint", number).notes)).recorded:
            return recorded
        dropped = self._store.starting("dropped", f"{number}/")  # all that format 1 kept
        return recorded | Conditions(absent=frozenset(record.notes["client"] for record in dropped))

    def _here(self) -> Conditions:
        return Conditions(machines=frozenset([compute.machine(self.settings)]))

    def _artefact(self, kind: str, number: int) -> Artefact:
        if artefact := self._store.get(kind, number):
            return artefact
        raise FedUnlearnError(f"the ledger has no {kind} for round {number}.")


def _tensors(state: TrainState) -> dict[str, Tensor]:
    return {"weights": state.weights, **state.optimizer}
