"""Flower's `Strategy` interface, as a thin adapter over a strategy's calls."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedunlearn.flower import wire
from fedunlearn.flower.names import NodeNames
from fedunlearn.serving.served import served
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.calls import Call
from fedunlearn.system import compute
from fedunlearn.system.console import logger


class FlowerStrategy(Strategy):
    """Lets Flower's own `start` drive a run, on any grid of FedUnlearn's ClientApps. The caller holds the run's lock.

    The run folder is the whole state, so the arrays that Flower passes in are not read.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @abstractmethod
    def training(self, backend: Backend | None) -> Call[None]:
        """Prepare one step of training, which is published by the next `flush`."""

    @abstractmethod
    def evaluation(self) -> Call[dict[str, float]]:
        """Prepare to measure the served model on the rows that clients hold out. It gives nothing if they hold none."""

    @abstractmethod
    def prepare(self) -> None:
        """Publish whatever a new run starts from, unless that has been done."""

    def flush(self) -> None:
        """Return once every step is published. Whatever reads or changes the stored state calls this first."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        with compute.reproducible(self.folder.settings):
            self.prepare()
            return self._send(self.training(None), grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, None]:
        with compute.reproducible(self.folder.settings):
            self._receive(replies)
            self.flush()
        return ArrayRecord({name: Array(tensor) for name, tensor in served(self.folder).tensors.items()}), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self._send(self.evaluation(), grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return MetricRecord(self._receive(replies)) or None

    def summary(self) -> None:
        logger.info("%s among %d clients", self.folder.settings.strategy, len(self.folder.manifest.clients))

    def _send(self, call: Call[Any], grid: Grid) -> list[Message]:
        nodes = NodeNames(grid, self.folder.settings.timeout).online()
        self._call, self._sent = call, {nodes[a.client]: a for a in call.assignments if a.client in nodes}
        contents = zip(self._sent.items(), wire.instructions(call.config, list(self._sent.values())), strict=True)
        return [Message(content, node, sent.task.message_type) for (node, sent), content in contents]

    def _receive(self, replies: Iterable[Message]) -> Any:
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        return self._call.finish({a.client: wire.result(by_node.get(n), a.task.reply) for n, a in self._sent.items()})
