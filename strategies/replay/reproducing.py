"""Finding out whether a wrapped app's clients give the same reply to the same message.

A client that does has nothing hidden. One that does not either draws random numbers that the app has not seeded, which
is harmless, or remembers earlier rounds outside `Context.state`, and so may still hold the target. Three more runs,
two of them under one seed, tell the two apart.
"""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from flwr.app import Message, RecordDict
from torch import Tensor

from fedunlearn.core.failures import Failure
from fedunlearn.core.tensors import flatten
from fedunlearn.flower.records import tensor_of
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.replay.nodes import AppNodes, read
from fedunlearn.strategies.replay.replay import Replay

ROUNDING = {"float32": 1e-3, "int8": 0.05}
"""How far two replies may lie apart and count as the same, as a share of the update, at each precision of the log."""
SPREAD = 3.0
"""A logged reply that lies this many times further from a rerun than two reruns do is not explained by chance."""


@dataclass
class Reproduction:
    """Each client that was checked is in one of the three sets."""

    same: set[str] = field(default_factory=set)
    random: set[str] = field(default_factory=set)
    unexplained: set[str] = field(default_factory=set)
    runs: dict[str, int] = field(default_factory=dict)
    """How often each client trained for it."""
    _everyone: bool = False

    def check(self, log: RoundLog, nodes: AppNodes, new_replay: Callable[[], Replay], everyone: bool) -> int:
        """Run the first logged round again, at `everyone` in it or at one client, unless that has been done.

        Return the most times that any client trained for it.
        """
        if self._everyone or (self.runs and not everyone):
            return 0
        self._everyone, exclusions = everyone, nodes.folder.exclusions()
        there, known = exclusions.retained.intersection(nodes.online()), log.oldest <= log.rounds
        rounds = range(log.oldest if known else 1, log.rounds + 1)
        if (number := next((t for t in rounds if there.intersection(log.cohort(t))), None)) is None:
            return 0
        replay, cohort, changed = new_replay(), log.cohort(number), exclusions.omitted_rows
        start = log.checkpoint(number - 1 if known else 0)
        replay.seek(number - 1)
        replay.configure(start, replay.logged(number).sent or cohort)
        clients = sorted(there.intersection(cohort) - self.runs.keys(), key=lambda c: (c in changed, cohort[c].rows, c))
        messages = {c: m for c, m in replay.as_logged().items() if c in clients[: None if everyone else 1]}
        logged, norms = dict[str, Tensor](), dict[str, float]()
        if known:
            updates = log.updates(number).whole([list(cohort).index(client) for client in messages])
            norms = dict(zip(messages, updates.norm(dim=1).tolist(), strict=True))
            # Only a client's first reply, from all of its rows and before any correction, is one that it can repeat.
            for client, content in replay.logged_replies(number, start).items() if log.is_exact(number - 1) else ():
                if content and client in messages and client not in changed and log.rounds_of([client])[0] == number:
                    logged[client] = _values(content)
        self._compare(partial(self._run, nodes, number, messages), set(messages), logged, norms, log)
        return max((self.runs.get(client, 0) for client in messages), default=0)

    def _compare(
        self,
        run: Callable[..., dict[str, Tensor]],
        clients: set[str],
        logged: Mapping[str, Tensor],
        norms: Mapping[str, float],
        log: RoundLog,
    ) -> None:
        def apart(client: str, one: Tensor, other: Tensor) -> float:
            scale = norms.get(client) or float(one.norm()) or 1
            return float((one - other).norm()) / scale if len(one) == len(other) else torch.inf

        # A process that has just started remembers nothing, so its first reply alone would not show that it can.
        first, second = run(clients), run(clients)
        earlier = {client: logged.get(client, reply) for client, reply in first.items() if client in second}
        slack = ROUNDING.get(log.settings.log.precision, ROUNDING["float32"])
        self.same |= {c for c in earlier if max(apart(c, earlier[c], now[c]) for now in (first, second)) <= slack}
        one, twin, other = (run(earlier.keys() - self.same, draw=draw) for draw in (0, 0, 1))
        for c in earlier.keys() - self.same:
            repeats = c in one.keys() & twin.keys() & other.keys() and apart(c, one[c], twin[c]) <= ROUNDING["float32"]
            by_chance = repeats and apart(c, one[c], earlier[c]) <= SPREAD * apart(c, one[c], other[c]) + slack
            (self.random if by_chance else self.unexplained).add(c)

    def _run(
        self, nodes: AppNodes, number: int, messages: Mapping[str, Message], clients: set[str], **more: Any
    ) -> dict[str, Tensor]:
        found, lineage = {}, secrets.token_hex(4)  # so that each run starts with no state
        replies = nodes.send({client: messages[client] for client in sorted(clients)}, number, lineage=lineage, **more)
        for client, reply in replies.items():
            with suppress(Failure):
                found[client], self.runs[client] = _values(read(reply)[0]), self.runs.get(client, 0) + 1
        return found


def _values(content: RecordDict) -> Tensor:
    """Give all of a reply's finite numbers, with the bytes of any array that holds something else."""
    arrays = (array for record in content.array_records.values() for array in record.values())
    tensors = (torch.tensor(list(a.data)) if (tensor := tensor_of(a)) is None else tensor for a in arrays)
    return flatten([torch.zeros(0), *(tensor.double().nan_to_num(0, 0, 0) for tensor in tensors)])
