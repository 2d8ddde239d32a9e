"""Having one client train its logged rounds again, without the rows that are to be forgotten."""

from collections.abc import Sequence
from functools import partial

import torch
from flwr.serverapp import Grid
from torch import Tensor

from fedunlearn.ledger.rounds import Share
from fedunlearn.ledger.store import Artefact, Store
from fedunlearn.lmcleaner.sweep import Replacement
from fedunlearn.messages import Redo, Redone
from strategies import calls
from strategies.averaging import Averaging

MOST_VALUES, MOST_ROUNDS = 2**24, 16
"""In one message."""


def redo(strategy: Averaging, grid: Grid, client: str, rounds: Sequence[int]) -> dict[int, Replacement]:
    """The new updates wait on disk, unnamed, so that memory does not grow with the rounds."""
    folder, log, replacements = strategy.folder, strategy.log, {}
    at_once = max(1, min(MOST_ROUNDS, MOST_VALUES // log.layout.size))
    for first in range(0, len(rounds), at_once):
        starts = {number: log.checkpoint(number - 1).weights.cpu() for number in rounds[first : first + at_once]}
        task = Redo(rounds=tuple(starts), starts=torch.stack(list(starts.values())))
        answers = calls.ask(folder, grid, {client: task}, Redone, partial(_check, task), rounds=len(starts))
        if client not in answers.usable:
            reason = answers.dropped.get(client, "it has asked to be forgotten")
            raise calls.NoClientAnswered(f'client "{client}" must train again without those rows: {reason}.')
        reply = answers.usable[client]
        for number, weights, rows, loss in zip(reply.rounds, reply.weights, reply.rows, reply.losses, strict=True):
            stored = folder.store.stage("redone", number, {"update": weights - starts[number]}).artefact
            update = partial(_update, folder.store, stored)
            replacements[number] = Replacement(client, Share(rows, loss), update, calls.conditions(answers.usable))
    return replacements


def _update(store: Store, stored: Artefact) -> Tensor:
    return store.read(stored)["update"]


def _check(task: Redo, reply: Redone) -> None:
    count = len(reply.rounds)
    fits = reply.weights.shape == (count, task.starts.shape[1]) and reply.weights.dtype == torch.float32
    if not (
        fits
        and len(reply.rows) == len(reply.losses) == len(set(reply.rounds)) == count
        and set(reply.rounds) <= set(task.rounds)
    ):
        raise ValueError("its reply does not match the rounds that it was asked for")
