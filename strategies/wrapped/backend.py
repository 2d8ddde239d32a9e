"""A backend that turns FedUnlearn's training task into the app's own messages, and its replies back."""

import copy
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, cast

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Assignment, Results, Train, Trained
from fedunlearn.flower import wire
from fedunlearn.flower.exchange import exchange
from fedunlearn.flower.names import NodeNames
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.wrapped.translation import to_arrays, to_flat


def only(nodes: Iterable[int]) -> Grid:
    """Make what the app's strategy is shown of the grid, so that it can pick no one else."""
    return cast(Grid, SimpleNamespace(get_node_ids=list(nodes).copy))


class AppBackend(Backend):
    def __init__(
        self, folder: RunFolder, names: NodeNames, strategy: FedAvg, config: ConfigRecord, order: list[str]
    ) -> None:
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
        eligible = self._folder.exclusions().eligible
        return len(eligible.intersection(self.online())) >= min(self._needed, len(eligible))

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        if not isinstance(task := assignments[0].task, Train):
            return {}  # the app's ClientApp knows none of FedUnlearn's other tasks
        online = self.online()
        clients = {online[given.client]: given.client for given in assignments if given.client in online}
        messages, self.replies = self._instructions(task, list(clients)) if clients else [], []
        replies = zip(messages, exchange(self._names.grid, messages, config.settings.timeout), strict=True)
        return {clients[sent.metadata.dst_node_id]: self._translate(reply) for sent, reply in replies}

    def _instructions(self, task: Train, nodes: list[int]) -> list[Message]:
        """A round that is run again gets the config that it had, as a strategy may change its own as it goes."""
        strategy, database = self._strategy, self._folder.database
        arrays, fact = to_arrays(task.weights, self._folder.config.layout, self._order), f"config/{task.round}"
        if task.again:
            config = ConfigRecord({key: _from_json(value) for key, value in database.fact(fact).items()})
            content = RecordDict({strategy.arrayrecord_key: arrays, strategy.configrecord_key: config})
            return [Message(content, node, Train.message_type) for node in nodes]
        messages = list(strategy.configure_train(task.round, arrays, self._config, only(nodes)))
        sent = (
            messages[0].content.config_records.get(strategy.configrecord_key, ConfigRecord())
            if messages
            else ConfigRecord()
        )
        database.set_fact(fact, {key: _to_json(value) for key, value in sent.items()})
        return messages

    def _translate(self, reply: Message | None) -> Trained | Failure:
        if reply is None or reply.has_error():
            return wire.result(reply, Trained)
        try:
            (arrays,), (record,) = reply.content.array_records.values(), reply.content.metric_records.values()
            metrics: dict[str, Any] = dict(record)
            losses = (value for name, value in metrics.items() if "loss" in name.lower())
            loss = next((value for value in losses if not isinstance(value, list)), None)
            weights = to_flat(arrays, self._folder.config.layout)
            body = Trained(weights=weights, rows=metrics[self._strategy.weighted_by_key], loss=loss)
        except Exception as error:  # a site can send anything
            return Failure(
                f"not one ArrayRecord and one MetricRecord with a row count ({type(error).__name__}: {error})"
            )
        self.replies.append(reply.content)
        return body


def _to_json(value: object) -> object:
    """A ConfigRecord may hold bytes, which JSON cannot, but never a dict."""
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value
