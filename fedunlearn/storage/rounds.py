"""The round log: `checkpoint/t` is the model after round `t`, and `updates/t` is what led to it.

`updates/t` names the round's clients. Their updates are in its own file, or in those of `update-part/t/…`.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedunlearn.core import seeding, update_sum
from fedunlearn.core.failures import Failure
from fedunlearn.core.tensors import from_bytes
from fedunlearn.core.trajectory import ClientStats, Cohort, TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods import aggregators
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.quantised import Encoder
from fedunlearn.storage.store import Artefact, Staged, client_source
from fedunlearn.storage.stored_updates import StoredUpdates
from fedunlearn.storage.update_writer import Destination, UpdateWriter, Written
from fedunlearn.system import compute

PART = "update-part"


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
    """A row for each client; or none at all, where they are `written`."""
    end: TrainState
    failed: Mapping[str, Failure] = field(default_factory=dict)
    """Why each client that was asked gave no usable update."""
    conditions: Conditions = field(default_factory=Conditions)
    shifted: Shifted = field(default_factory=Shifted)
    exchange: bytes = b""
    """What a wrapped app's messages held besides the model and the updates."""
    written: Written | None = None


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
        whole, places = self._artefact("updates", number), dict[int, tuple[Path, int]]()
        for part in [whole] if whole.file else self._parts(number):
            path, positions = (
                self._store.checked_path(part),
                range(len(whole.notes)) if whole.file else part.notes["of"],
            )
            places |= {position: (path, row) for row, position in enumerate(positions)}
        if len(places) != len(whole.notes):
            raise FedUnlearnError(f"the log no longer has the updates of round {number}.")
        return StoredUpdates({c: places[position] for position, c in enumerate(whole.notes)}, self.layout, self.device)

    def read(self, written: Written) -> StoredUpdates:
        """Read back updates that have just been written."""
        folder = self._store.folder
        places = {c: (folder / part.file, row) for part in written.parts for row, c in enumerate(part.clients)}
        return StoredUpdates(places, self.layout, self.device)

    def exchange(self, number: int) -> bytes:
        """Read what a wrapped app's messages held besides the model and the updates."""
        stored = self._store.read(whole) if (whole := self._artefact("updates", number)).file else {}
        return stored["exchange"].numpy().tobytes() if "exchange" in stored else b""

    def writer(self, number: int, clients: Collection[str], kept: bool = True) -> UpdateWriter:
        """Make a writer for these clients' updates. Where they are not to be `kept`, it only sums them."""
        encoder, prefix = self._encoder(number, clients), f"updates-{number}-{secrets.token_hex(6)}"
        encoder = encoder if kept else replace(encoder, precision="none")
        return UpdateWriter(Destination(self._store.folder, encoder, prefix), len(clients))

    def discard(self, written: Written) -> None:
        for part in written.parts:
            (self._store.folder / part.file).unlink()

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
        update = self._encoder(0, ()).client_bytes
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
        conditions = replace(conditions, absent=conditions.absent.difference(done.cohort))
        stats = {client: (own.rows, own.loss) for client, own in done.cohort.items()}
        encoded = self.encode(done) if number >= oldest and not done.written else None
        updates = self._store.stage("updates", number, encoded, [before, *map(client_source, done.cohort)], stats)
        notes = {"exact": exact} | conditions.notes() | done.shifted.notes()
        end = _tensors(done.end) if number >= oldest - 1 else None
        staged = [updates, self._store.stage("checkpoint", number, end, [before, updates.artefact.name], notes)]
        if done.written and number < oldest:
            self.discard(done.written)
        position = {client: place for place, client in enumerate(done.cohort)}
        for count, part in enumerate(done.written.parts if done.written and number >= oldest else ()):
            notes = {"of": [position[client] for client in part.clients]}
            artefact = Artefact(PART, f"{number}/{count}", notes, part.file, part.sha256)
            staged.append(self._store.stage_file(artefact, [updates.artefact.name]))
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

    def change(self, done: Round) -> Tensor:
        """Combine a round's updates into one, as the server's rule does."""
        if done.written:
            return update_sum.mean(done.written.values.to(self.device), done.written.rows)
        rows = [stats.rows for stats in done.cohort.values()]
        return aggregators.combined(self.settings.strategy, self.settings.server, done.updates, rows)

    def step(self, start: TrainState, change: Tensor) -> TrainState:
        state = replace(start, weights=start.weights.to(self.device))
        return aggregators.step(self.settings.strategy, self.settings.server, self.layout, state, change)

    def trim(self) -> list[str]:
        """Let go of the round that the latest one pushed out of the window, and name the files that it had."""
        number = self.oldest - 1
        expired = [self._artefact("updates", number), *self._parts(number)]
        expired += [self._artefact("checkpoint", number - 1)] if number > 1 else []
        for artefact in expired:
            self._store.expire(artefact.kind, artefact.key)
        return [artefact.file for artefact in expired if artefact.file]

    def _oldest(self, rounds: int) -> int:
        if self.settings.log.precision == "none":
            return rounds + 1
        return max(1, rounds - self.settings.log.window + 1) if self.settings.log.window else 1

    def encode(self, done: Round) -> dict[str, Tensor]:
        exchange = {"exchange": from_bytes(done.exchange)} if done.exchange else {}
        if self.settings.log.precision == "float32":
            return {"values": done.updates} | exchange
        encoder = self._encoder(done.number, done.cohort)
        encoder.encode(done.updates, list(done.cohort), encoded := encoder.allocate(len(done.cohort)))
        return encoded | exchange

    def _encoder(self, number: int, clients: Iterable[str]) -> Encoder:
        # Seeded by the cohort too, so that the errors of successive rewrites are independent.
        seed = seeding.seed_for(self.settings.seed, "rounding", number, *sorted(clients))
        return Encoder(self.layout, self.settings.log.precision, seed, self.device)

    def _parts(self, number: int) -> list[Artefact]:
        return [part for part in self._store.starting(PART, f"{number}/") if part.file]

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
