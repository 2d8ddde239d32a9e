"""A wrapped app's nodes, by the names of their clients."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, RecordDict

from fedunlearn.core import seeding
from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Identify
from fedunlearn.flower import notes, wire
from fedunlearn.flower.exchange import exchange
from fedunlearn.flower.names import NodeNames
from fedunlearn.flower.notes import Directions, Remarks
from fedunlearn.flower.view import NodeView
from fedunlearn.storage.app import lineages
from fedunlearn.storage.folder import RunFolder


@dataclass
class AppNodes:
    """A process without the app has no `names`, and so no node is online."""

    folder: RunFolder
    names: NodeNames | None = None
    restarted: bool = False
    """Whether an earlier start of the app logged rounds."""

    @property
    def grid(self) -> Any:
        return self.names.grid if self.names else None

    def online(self) -> dict[str, int]:
        """Find each client's node. A client that is new joins the roster."""
        if not self.names:
            return {}
        nodes, folder = self.names.online(), self.folder
        if self.names.keys != folder.database.fact("keys"):
            folder.database.set_fact("keys", self.names.keys)
        if new := sorted(set(nodes).difference(folder.manifest.clients)):
            folder.amend(clients=(*folder.manifest.clients, *new))
        return nodes

    def ids(self, clients: Collection[str]) -> dict[str, int]:
        """Give each of these clients a node id, which is made up for one that is offline."""
        online = self.online()
        return {client: online.get(client) or seeding.seed_for("node", client) for client in clients}

    def view(self) -> NodeView:
        """Show the nodes of the clients that may take part in new work."""

        def shown() -> list[int]:
            online, eligible = self.online(), self.folder.exclusions().eligible
            return [node for client, node in online.items() if client in eligible]

        def stand_ins() -> Collection[int]:
            return self.ids(set(self.folder.manifest.clients) - self.folder.exclusions().eligible).values()

        self.online()
        count = len(self.folder.exclusions().eligible)
        return NodeView(self.grid, shown, stand_ins, count if count < len(self.folder.manifest.clients) else None)

    def cohort_view(self, ids: Mapping[str, int]) -> NodeView:
        """Show a logged round's clients alone."""
        others = self.ids([client for client in self.folder.manifest.clients if client not in ids])
        return NodeView(self.grid, ids.values, others.values, len(ids), everyone=True)

    def direct(self, messages: Mapping[str, Message], again: int | None = None, **more: Any) -> None:
        """Add each client's directions to its message: for new work, or for running the logged round `again`."""
        omitted, kept = self.folder.exclusions().omissions(messages, again), lineages(self.folder)
        fresh = bool(again) or self.restarted
        for client, message in messages.items():
            usual = {"lineage": kept[0], "keep": kept, "fresh_noise": fresh}
            usual |= {"omitted": omitted[client].rows, "id_key": omitted[client].key}
            message.content = notes.attach(message.content, Directions(**usual | more))

    def send(self, messages: Mapping[str, Message], again: int | None = None, **more: Any) -> dict[str, Message | None]:
        """Send copies of these messages to those of the clients that are online, and wait for their replies."""
        online = self.online()
        copies = {c: Message(m.content, online[c], m.metadata.message_type) for c, m in messages.items() if c in online}
        self.direct(copies, again, **more)
        replies = exchange(self.grid, list(copies.values()), self.folder.settings.timeout)
        return dict.fromkeys(messages) | dict(zip(copies, replies, strict=True))

    def drop_old_state(self) -> None:
        """Have every client delete the state of lineages that are gone. One that is offline does so when next asked."""
        self.send(dict.fromkeys(self.online(), Message(wire.encode(Identify()), 1, Identify.message_type)))


def read(reply: Message | None) -> tuple[RecordDict, Remarks]:
    """Give a reply's content as the app wrote it, and the client's remarks, or raise its `Failure`."""
    if reply is None or reply.has_error():
        raise wire.failure(reply)
    try:
        content, remarks = notes.detach(reply.content, Remarks)
    except ValueError:
        raise Failure("its reply has a malformed note") from None
    return content, remarks or Remarks()
