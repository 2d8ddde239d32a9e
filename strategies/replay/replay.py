"""A copy of the app's strategy, taken through the rounds from its first state."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from torch import Tensor

from fedunlearn.core import whole_state
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.flower.records import arrays_of, from_json, tensors_of
from fedunlearn.storage.app import App
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.replay import aggregation, copies, replies
from fedunlearn.strategies.replay.nodes import AppNodes
from fedunlearn.strategies.replay.replies import Exchange

CHANGES = "config-changes"
"""The kind of artefact that says how the app's own loop changed a config before a round, under "train/ROUND"."""


class Replay:
    def __init__(self, first: Any, app: App, log: RoundLog, nodes: AppNodes) -> None:
        self.strategy, self._app, self._log, self._nodes = copies.duplicate(first, nodes.grid), app, log, nodes
        self.configs = {"train": ConfigRecord(), "evaluate": ConfigRecord()}
        self.number = 0
        """The rounds that it has been through."""
        self.end: TrainState | None = None
        """Where the last of them led."""
        self.messages: dict[str, Message] | None = None
        """Those of the next round, once it is configured."""
        self.lineage = secrets.token_hex(4)

    def tensors(self, state: TrainState) -> dict[str, Tensor]:
        return whole_state.unpack(state, self._log.layout, self._app.array_names)

    def logged(self, number: int) -> Exchange:
        return (
            Exchange.logged(self._log, number, copies.weight_key(self.strategy))
            if number >= self._log.oldest
            else Exchange()
        )

    def logged_replies(self, number: int, start: TrainState) -> dict[str, RecordDict | None]:
        log, tensors, cohort = self._log, self.tensors(start), list(self._log.cohort(number))
        updates = dict(zip(cohort, log.updates(number).whole(list(range(len(cohort)))), strict=True))
        answered = self.logged(number).answered.items()
        return {c: replies.join(rest, updates[c], tensors, log.layout) if rest else None for c, rest in answered}

    def seek(self, last: int, evaluate: bool = False) -> None:
        """Go through the logged rounds up to `last`. Those that have left the log's window are passed over."""
        for number in range(self.number + 1, last + 1):
            if number < self._log.oldest:
                self._change("train", number)
                self._change("evaluate", number)
                self.number = number
                continue
            start, exchange = self._log.checkpoint(number - 1), self.logged(number)
            self.configure(start, exchange.sent or exchange.answered)
            self.aggregate(self.logged_replies(number, start))
            self.evaluate(self._log.checkpoint(number), evaluate)

    def configure(self, start: TrainState, clients: Collection[str]) -> dict[str, Message]:
        """Have the strategy address these clients for the next round."""
        number, ids = self.number + 1, self._nodes.ids(clients)
        self._change("train", number)
        self._start, self.messages = start, {}
        if not ids:
            return self.messages
        with copies.expecting(self.strategy, len(ids), everyone=True):
            arrays, view = arrays_of(self.tensors(start)), self._nodes.cohort_view(ids)
            made = {
                m.metadata.dst_node_id: m
                for m in self.strategy.configure_train(number, arrays, self.configs["train"], view)
            }
        if not made:
            raise FedUnlearnError(f"the app's strategy addressed no client when round {number} was run again.")
        sent = self.logged(number).sent if not made.keys() >= set(ids.values()) else {}
        for client, node in ids.items():  # a strategy that samples in its own way may have picked only some
            self.messages[client] = made.get(node) or _like(next(iter(made.values())), node, sent.get(client, {}))
        return self.messages

    def as_logged(self) -> dict[str, Message]:
        """Give the next round's messages with the configs that they had the first time, so that replies compare."""
        sent = self.logged(self.number + 1).sent
        return {c: _like(m, m.metadata.dst_node_id, sent.get(c, {})) for c, m in (self.messages or {}).items()}

    def aggregate(self, contents: Mapping[str, RecordDict | None]) -> TrainState:
        """Have the strategy aggregate these replies, where `None` stands for an error."""
        messages, self.messages, self.number, self.end = self.messages, None, self.number + 1, self._start
        if messages:
            answers = [
                Message(Error(0, "it failed") if content is None else content, reply_to=messages[client])
                for client, content in contents.items()
            ]
            with copies.expecting(self.strategy, len(messages)):
                arrays = aggregation.train(self.strategy, self.number, answers)[0]
            self.end = self.end if arrays is None else whole_state.pack(tensors_of(arrays), self._log.layout)
        return self.end

    def evaluate(self, state: TrainState, ask: bool, **directions: Any) -> None:
        """Have clients evaluate the round's result, if the strategy is known to learn from that."""
        self._change("evaluate", self.number)
        if not (ask and self._app.learns_from_evaluation):
            return
        view, clients = self._nodes.view(), {node: client for client, node in self._nodes.online().items()}
        with copies.expecting(self.strategy, len(view.nodes())):
            view.most, arrays = len(view.nodes()), arrays_of(self.tensors(state))
            made = self.strategy.configure_evaluate(self.number, arrays, self.configs["evaluate"], view)
            shown = set(view.nodes())
            asked = {clients[m.metadata.dst_node_id]: m for m in made if m.metadata.dst_node_id in shown}
            answers = [reply for reply in self._nodes.send(asked, **directions).values() if reply]
            aggregation.evaluate(self.strategy, self.number, answers)

    def _change(self, kind: str, number: int) -> None:
        if changes := self._nodes.folder.store.get(CHANGES, f"{kind}/{number}"):
            for name, value in changes.notes.items():
                self.configs[kind].pop(name, None)
                self.configs[kind].update({} if value is None else {name: from_json(value)})


def _like(message: Message, node: int, records: replies.Records) -> Message:
    """Make a message with another's arrays and these records."""
    arrays = {name: record for name, record in message.content.items() if isinstance(record, ArrayRecord)}
    logged = {name: from_json(record) for name, record in records.items()}
    content = RecordDict(arrays | logged) if records else message.content
    return Message(content, node, message.metadata.message_type)
