"""Putting a corrected round together, from logged updates with a shift and from replies, a few clients at a time."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedunlearn.core import update_sum
from fedunlearn.core.trajectory import Cohort
from fedunlearn.storage.rounds import Round
from fedunlearn.storage.stored_updates import StoredUpdates
from fedunlearn.storage.update_writer import Destination, UpdateWriter, Written
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.unlearners.lmcleaner.rerunning import Replies
from fedunlearn.system import compute

JOB_VALUES = 2**21
"""A worker's share of a round has at least this many values, or sending it the shift would cost more than it saves."""


@dataclass(frozen=True)
class Shifting:
    """A job that shifts some clients' logged updates, sums them and writes them anew."""

    logged: StoredUpdates
    rows: Mapping[str, int]
    shift: Tensor | None
    destination: Destination
    hardware: compute.Hardware

    def __call__(self) -> Written:
        with compute.reproducible(self.hardware):
            self.into(writer := UpdateWriter(self.destination, len(self.rows)))
            return writer.close()

    def into(self, writer: UpdateWriter) -> None:
        for clients, updates in self.logged.in_groups():
            shifted = updates if self.shift is None else updates.add_(self.shift)
            writer.add(clients, [self.rows[client] for client in clients], shifted)


@dataclass(frozen=True)
class Rewriter:
    strategy: Averaging
    backend: Backend

    def mean(self, number: int, logged: StoredUpdates, cohort: Cohort) -> Tensor:
        """Average these clients' logged updates."""
        self._shift(logged, cohort, None, writer := self.strategy.log.writer(number, cohort, kept=False))
        total = writer.close()
        return update_sum.mean(total.values.to(logged.device), total.rows)

    def replied(self, done: Round, replies: Replies) -> Round:
        """Give its updates to a round that everyone has run again."""
        if not self.strategy.needs_only_sums:
            return _stacked(done, [], replies, done.cohort)
        writer = self.strategy.log.writer(done.number, done.cohort)
        for written in replies.written:
            writer.merge(written)
        replies.written.clear()  # their files are now the round's own
        return _written(done, writer, replies)

    def shifted(
        self, done: Round, logged: StoredUpdates, shift: Tensor | None, replies: Replies, own: Collection[str]
    ) -> Round:
        """Give a round its updates: the replies of `own`, who come last, and the others' logged ones with the shift."""
        kept = {client: stats for client, stats in done.cohort.items() if client not in own}
        if not self.strategy.needs_only_sums:
            updates = logged.named(list(kept))
            return _stacked(done, [updates if shift is None else updates.add_(shift)], replies, own)
        self._shift(logged, kept, shift, writer := self.strategy.log.writer(done.number, done.cohort))
        return _written(done, writer, replies)

    def _shift(self, logged: StoredUpdates, cohort: Cohort, shift: Tensor | None, writer: UpdateWriter) -> None:
        def job(clients: Collection[str]) -> Shifting:
            rows = {client: cohort[client].rows for client in clients}
            return Shifting(logged.only(clients), rows, shift, writer.destination, self.strategy.log.settings)

        shares = min(len(cohort), len(cohort) * logged.layout.size // JOB_VALUES)
        if shares < 2 or (shares := min(shares, self.backend.parallelism())) < 2:
            job(cohort).into(writer)
            return
        in_order = logged.only(cohort).places
        jobs = [job(clients) for clients in itertools.batched(in_order, math.ceil(len(cohort) / shares), strict=False)]
        for written in self.backend.run_jobs(jobs):
            writer.merge(written)


def _stacked(done: Round, first: list[Tensor], replies: Replies, clients: Collection[str]) -> Round:
    parts = [*first, *(replies.updates[client]()[None] for client in clients)]
    return replace(done, updates=parts[0] if len(parts) == 1 else torch.cat([done.updates, *parts]))


def _written(done: Round, writer: UpdateWriter, replies: Replies) -> Round:
    for client in (client for client in done.cohort if client not in writer.clients):
        writer.add([client], [done.cohort[client].rows], replies.updates[client]()[None])
    return replace(done, written=writer.close())
