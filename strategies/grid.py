"""A Flower Grid with one node for each client, under an id that never changes.

Every engine, and deployment, is such a grid. The two private parts of Flower that a custom Grid needs, the
task identity and a message's id, are touched only here.
"""

import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedunlearn import draws

T = TypeVar("T")


@cache
def node_id(client: str) -> int:
    return draws.seed_for("node", client)


def allow_messages() -> None:
    """Flower makes messages only inside a task that it started. Stand in for one where there is none."""
    for name in ("task_id", "run_id", "node_id"):
        if getattr(TaskIdentity, f"_{name}") is None:
            setattr(TaskIdentity, name, 1)


class ClientGrid(Grid):
    def __init__(self) -> None:
        allow_messages()
        self._run = Run.create_empty(TaskIdentity.run_id)
        self._replies: dict[str, Message] = {}

    @abstractmethod
    def online(self) -> Iterable[str]:
        """The clients that can be reached now."""

    @abstractmethod
    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterable[Message]:
        """Take each message to its client, and return the replies that came in time, made with `reply_to`."""

    def ready(self) -> bool:
        """Whether enough clients are there to train. Requests are served either way."""
        return True

    def lanes(self) -> int:
        """How many of the server's own jobs can run at once."""
        return 1

    def run_jobs(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Do work of the server's own, never at a client. A job may be copied to another process."""
        return [job() for job in jobs]

    def get_node_ids(self) -> list[int]:
        return [node_id(client) for client in self.online()]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        clients = {node_id(client): client for client in self.online()}
        nodes = ((message.metadata.dst_node_id, message) for message in messages)
        return list(self.deliver([(clients[node], message) for node, message in nodes if node in clients], timeout))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        named = {secrets.token_hex(16): message for message in messages}
        for name, message in named.items():
            message.metadata.__dict__["_message_id"] = name
        self._replies |= {r.metadata.reply_to_message_id: r for r in self.send_and_receive(named.values())}
        return list(named)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(name) for name in message_ids if name in self._replies]

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run


class NobodyOnline(ClientGrid):
    """A deployed run, seen from any process but its server."""

    def online(self) -> Iterable[str]:
        return ()

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterable[Message]:
        return ()
