"""A grid that turns FedUnlearn's training task into the app's own messages, and its replies back."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import FedAvg

from fedunlearn import wire
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.messages import Train, Trained
from strategies.exchange import exchange
from strategies.grid import ClientGrid, NobodyOnline
from strategies.wrapped.names import Names
from strategies.wrapped.translation import to_arrays, to_flat

logger = logging.getLogger("fedunlearn")


class Only(NobodyOnline):
    """What the app's strategy is shown, so that it can pick no one else."""

    def __init__(self, nodes: Sequence[int]) -> None:
        super().__init__()
        self._nodes = list(nodes)

    def get_node_ids(self) -> list[int]:
        return self._nodes


class AppGrid(ClientGrid):
    def __init__(
        self, folder: RunFolder, names: Names, strategy: FedAvg, config: ConfigRecord, order: list[str]
    ) -> None:
        super().__init__()
        self._folder, self._names, self._config, self._order = folder, names, config, order
        self._strategy = copy.copy(strategy)  # it addresses everyone that it is shown: the picking is already done
        self._strategy.fraction_train, self._strategy.min_train_nodes, self._strategy.min_available_nodes = 1.0, 0, 0
        self._needed = strategy.min_available_nodes
        self.replies: list[RecordDict] = []
        """The usable ones of the latest round, as the app sent them."""

    def online(self) -> dict[str, int]:
        nodes, folder = self._names.online(), self._folder
        if self._names.keys != folder.database.fact("keys"):
            folder.database.set_fact("keys", self._names.keys)
        if new := sorted(set(nodes).difference(folder.manifest.clients)):
            folder.amend(clients=(*folder.manifest.clients, *new))
        return nodes

    def ready(self) -> bool:
        eligible = self._folder.standing().eligible
        return len(eligible.intersection(self.online())) >= min(self._needed, len(eligible))

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterator[Message]:
        if not messages or messages[0][1].metadata.message_type != Train.message_type:
            return  # the app's ClientApp knows none of FedUnlearn's other tasks
        online = self.online()
        ours = {online[client]: message for client, message in messages if client in online}
        theirs = self._instructions(wire.decode(messages[0][1].content, Train), list(ours))
        self.replies = []
        for sent, reply in zip(theirs, exchange(self._names.grid, theirs, timeout or self._names.timeout), strict=True):
            if reply is not None:
                yield self._translate(reply, ours[sent.metadata.dst_node_id])

    def _instructions(self, task: Train, nodes: list[int]) -> list[Message]:
        """A round that is run again gets the config that it had, as a strategy may change its own as it goes."""
        strategy, database = self._strategy, self._folder.database
        arrays, fact = to_arrays(task.weights, self._folder.brief.layout, self._order), f"config/{task.round}"
        if task.again:
            config = ConfigRecord({key: _from_json(value) for key, value in database.fact(fact).items()})
            content = RecordDict({strategy.arrayrecord_key: arrays, strategy.configrecord_key: config})
            return [Message(content, node, Train.message_type) for node in nodes]
        messages = list(strategy.configure_train(task.round, arrays, self._config, Only(nodes)))
        sent = (
            messages[0].content.config_records.get(strategy.configrecord_key, ConfigRecord())
            if messages
            else ConfigRecord()
        )
        database.set_fact(fact, {key: _to_json(value) for key, value in sent.items()})
        return messages

    def _translate(self, reply: Message, asked: Message) -> Message:
        if reply.has_error():
            return Message(reply.error, reply_to=asked)
        try:
            (arrays,), (record,) = reply.content.array_records.values(), reply.content.metric_records.values()
            metrics: dict[str, Any] = dict(record)
            losses = (value for name, value in metrics.items() if "loss" in name.lower())
            loss = next((value for value in losses if not isinstance(value, list)), None)
            weights = to_flat(arrays, self._folder.brief.layout)
            body = Trained(weights=weights, rows=metrics[self._strategy.weighted_by_key], loss=loss)
        except Exception as error:  # a site can send anything
            reason = f"not one ArrayRecord and one MetricRecord with a row count ({type(error).__name__}: {error})"
            return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=asked)
        self.replies.append(reply.content)
        return Message(wire.encode(body), reply_to=asked)


def _to_json(value: object) -> object:
    """A ConfigRecord may hold bytes, which JSON cannot, but never a dict."""
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value
