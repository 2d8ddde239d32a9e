"""A strategy of Flower's older API behind the current interface, so that one piece of code logs and replays both."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy

from fedunlearn.core.failures import Cause
from fedunlearn.flower.unpublished.proxies import ProxyGrid, node_of
from fedunlearn.flower.view import NodeView

NUMPY, RAW = "numpy.ndarray", "raw-bytes"


def to_arrays(parameters: Parameters) -> ArrayRecord:
    """Name tensors by their places. One that is not in NumPy's format is kept as bytes, and named with its type too."""
    named = {}
    for place, data in enumerate(parameters.tensors):
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            named[str(place)] = Array("", (), NUMPY, data)
        else:
            named[f"{RAW} {place} {parameters.tensor_type}"] = Array(np.frombuffer(data, np.uint8))
    return ArrayRecord(named)


def to_parameters(arrays: ArrayRecord) -> Parameters:
    tensors = [array.numpy().tobytes() if name.startswith(RAW) else array.data for name, array in arrays.items()]
    return Parameters(tensors, next((name.split(" ", 2)[2] for name in arrays if name.startswith(RAW)), NUMPY))


class Clients:
    """The app's client manager, and the proxies of its nodes. A process without the app has no manager."""

    def __init__(self, manager: Any = None) -> None:
        self.manager, self._proxies = manager, dict[int, ClientProxy]()

    def grid(self) -> Any:
        while not (proxies := list(self.manager.all().values())):
            self.manager.wait_for(1, 1)
        return getattr(proxies[0], "grid", None) or ProxyGrid(self.manager)

    def proxy(self, node: int) -> ClientProxy:
        if node not in self._proxies and self.manager is not None:
            self._proxies |= {node_of(proxy): proxy for proxy in list(self.manager.all().values())}
        return self._proxies.get(node) or GridClientProxy(node, cast(Any, None), 0)

    def instructions(self, messages: Iterable[Message]) -> list[tuple[ClientProxy, Any]]:
        """Turn messages back into what the older server sends."""
        read = {"train": compat.recorddict_to_fitins, "evaluate": compat.recorddict_to_evaluateins}
        return [(self.proxy(m.metadata.dst_node_id), read[m.metadata.message_type](m.content, True)) for m in messages]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def replies(
    sent: Sequence[Message], results: Sequence[tuple[ClientProxy, Any]], failures: Sequence[Any]
) -> list[Message]:
    """Turn what the older server gathered into replies. It does not say which node an exception came from."""
    waiting, found = {message.metadata.dst_node_id: message for message in sent}, []
    for proxy, result in (*results, *(failure for failure in failures if isinstance(failure, tuple))):
        content = (
            compat.fitres_to_recorddict(result, True)
            if isinstance(result, FitRes)
            else compat.evaluateres_to_recorddict(result)
        )
        found.append(Message(content, reply_to=waiting.pop(node_of(proxy))))
    errors = zip((failure for failure in failures if not isinstance(failure, tuple)), waiting.values(), strict=False)
    return found + [Message(Error(int(Cause.CODE_RAISED), str(error)), reply_to=message) for error, message in errors]


class OlderStrategy:
    """Takes the calls of the current interface, and makes the older one's."""

    def __init__(self, strategy: Any, clients: Clients) -> None:
        self.strategy, self.clients = strategy, clients

    def configure_train(self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: NodeView) -> list[Message]:
        chosen = self.strategy.configure_fit(number, to_parameters(arrays), _Manager(self.clients, grid))
        return [Message(_content(ins), node_of(proxy), "train") for proxy, ins in chosen or ()]

    def aggregate_train(self, number: int, replies: Iterable[Message]) -> tuple[ArrayRecord | None, Any]:
        results, failures = self._sorted(replies, lambda content: compat.recorddict_to_fitres(content, True))
        parameters, metrics = (
            self.strategy.aggregate_fit(number, results, failures) if results or failures else (None, {})
        )
        return None if parameters is None else to_arrays(parameters), metrics

    def configure_evaluate(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: NodeView
    ) -> list[Message]:
        chosen = self.strategy.configure_evaluate(number, to_parameters(arrays), _Manager(self.clients, grid))
        return [Message(_content(ins), node_of(proxy), "evaluate") for proxy, ins in chosen or ()]

    def aggregate_evaluate(self, number: int, replies: Iterable[Message]) -> Any:
        results, failures = self._sorted(replies, compat.recorddict_to_evaluateres)
        return self.strategy.aggregate_evaluate(number, results, failures) if results or failures else (None, {})

    def _sorted(self, replies: Iterable[Message], read: Any) -> tuple[list[Any], list[Any]]:
        results, failures = list[Any](), list[Any]()
        for reply in replies:
            if reply.has_error():
                failures.append(ValueError(reply.error.reason))
                continue
            result = read(reply.content)
            (results if result.status.code == Code.OK else failures).append(
                (self.clients.proxy(reply.metadata.src_node_id), result)
            )
        return results, failures


def _content(ins: Any) -> RecordDict:
    return (compat.fitins_to_recorddict if isinstance(ins, FitIns) else compat.evaluateins_to_recorddict)(ins, True)


class _Manager:
    """The app's own client manager, with only the nodes of a view in it."""

    def __init__(self, clients: Clients, view: NodeView) -> None:
        self._clients, self._view = clients, view

    def all(self) -> dict[str, ClientProxy]:
        return {proxy.cid: proxy for proxy in map(self._clients.proxy, self._view.get_node_ids())}

    def num_available(self) -> int:
        return len(self._view.get_node_ids())

    __len__ = num_available

    def wait_for(self, num_clients: int, timeout: int = 86400) -> bool:
        return self._view.everyone or bool(self._clients.manager.wait_for(self._capped(num_clients), timeout))

    def sample(self, num_clients: int, min_num_clients: int | None = None, *more: Any, **named: Any) -> Any:
        if self._view.everyone:
            return list(self.all().values())
        count, least = self._capped(num_clients), min_num_clients and self._capped(min_num_clients)
        with self._without_the_hidden():
            return self._clients.manager.sample(count, least, *more, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clients.manager, name)

    def _capped(self, count: int) -> int:
        return count if self._view.most is None else min(count, self._view.most)

    @contextmanager
    def _without_the_hidden(self) -> Iterator[None]:
        manager, known = self._clients.manager, list(self._clients.manager.all().values())
        shown = set(self._view.nodes())
        hidden = [proxy for proxy in known if node_of(proxy) not in shown]
        for proxy in hidden:
            manager.unregister(proxy)
        try:
            yield
        finally:
            for proxy in hidden:
                manager.register(proxy)
