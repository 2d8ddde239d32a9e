"""One round of a wrapped app's own training, as it goes into the log."""

from collections.abc import Iterable, Mapping

from flwr.app import ArrayRecord, Error, Message

from fedunlearn.core import whole_state
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.limits import MAX_REASON_LENGTH
from fedunlearn.core.tensors import empty
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.flower.notes import Remarks
from fedunlearn.flower.records import tensors_of
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.rounds import Round
from fedunlearn.strategies.replay import replies
from fedunlearn.strategies.replay.nodes import AppNodes, read
from fedunlearn.strategies.replay.replies import Exchange, Reply


def addressed(nodes: AppNodes, messages: Iterable[Message]) -> dict[str, Message]:
    """Sort a strategy's messages by client, without those to nodes that may take no part."""
    eligible, found = nodes.folder.exclusions().eligible, dict[str, Message]()
    clients = {node: client for client, node in nodes.online().items() if client in eligible}
    for message in messages:
        client = clients.get(message.metadata.dst_node_id)
        if client and found.setdefault(client, message) is not message:
            raise Refused("the strategy sends one node several messages in a round. Put their records into one.")
    return found


def heard(nodes: AppNodes, sent: Mapping[str, Message], answers: Iterable[Message]) -> list[tuple[str | None, Message]]:
    """Name each reply's client, where it can be told, and leave out those of a client that has since been barred."""
    clients, eligible = (
        {m.metadata.dst_node_id: client for client, m in sent.items()},
        nodes.folder.exclusions().eligible,
    )
    named = [(clients.get(reply.metadata.src_node_id), reply) for reply in answers]
    for _, reply in named:
        if reply.has_error():  # Flower logs the whole of the reason
            reply.error = Error(reply.error.code, (reply.error.reason or "")[:MAX_REASON_LENGTH])
    return [(client, reply) for client, reply in named if client in eligible or (client is None and reply.has_error())]


class Recording:
    def __init__(self, nodes: AppNodes, number: int, start: TrainState, messages: Iterable[Message]) -> None:
        self._nodes, self.number, self.start, self._layout = nodes, number, start, nodes.folder.config.layout
        self.sent = addressed(nodes, messages)
        self._exchange = Exchange({client: replies.settings_of(message) for client, message in self.sent.items()})
        self._updates = empty((len(self.sent), self._layout.size), start.weights.device)
        self._places = {client: place for place, client in enumerate(sorted(self.sent))}
        self._failed: dict[str, Failure] = {}
        self.replies: dict[str, Reply] = {}
        self.remarks: dict[str, Remarks] = {}
        nodes.direct(self.sent)

    def take(self, answers: Iterable[Message], weight_key: str) -> list[Message]:
        """Note the replies, and give them as the strategy is to see them. One that is not finite becomes an error."""
        start, shown = whole_state.unpack(self.start, self._layout), []
        for client, reply in heard(self._nodes, self.sent, answers):
            try:
                if client:
                    reply.content, self.remarks[client] = read(reply)
                    row = self._updates[self._places[client]]
                    self.replies[client] = own = replies.split(reply.content, start, self._layout, weight_key, row)
                    self._exchange.answered[client] = own.rest
            except Failure as failure:
                if failure.cause is Cause.NO_ROWS:
                    del self._exchange.sent[str(client)]
                    continue
                self._failed[str(client)], self._exchange.answered[str(client)] = failure, None
                reply = reply if reply.has_error() else Message(Error(0, str(failure)), reply_to=self.sent[str(client)])
            shown.append(reply)
        return shown

    def result(self, arrays: ArrayRecord | None) -> Round:
        eligible, cohort = self._nodes.folder.exclusions().eligible, dict(sorted(self.replies.items()))
        silent = eligible.intersection(self._exchange.sent).difference(cohort)
        failed = {client: self._failed.get(client) or Failure("no reply") for client in sorted(silent)}
        places = [self._places[client] for client in cohort]
        updates = self._updates if len(places) == len(self.sent) else self._updates[places]
        end = self.start if arrays is None else whole_state.pack(tensors_of(arrays), self._layout)
        stats, conditions = {client: reply.stats for client, reply in cohort.items()}, Conditions(absent=silent)
        return Round(self.number, stats, updates, end, failed, conditions, exchange=self._exchange.to_bytes())
