"""The backend of `flwr run`: a worker on each of Flower's simulated nodes.

Flower looks for messages ten times a second, which is longer than a small round takes. So a node gets one message,
which asks it to connect to the server and to do jobs until the ServerApp ends. To connect, it needs that message's key.
"""

import pickle
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any, Self

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from fedunlearn.simulations.backends.base import STARTUP_SECONDS, WorkerBackend
from fedunlearn.simulations.backends.worker import process_worker
from fedunlearn.storage.folder import RunFolder
from fedunlearn.system import compute
from fedunlearn.system.processes import keep_freed_memory

WORK = "work"
LOOK_SECONDS, LIFETIME = 0.05, 10 * 365 * 86400.0
LONGEST_WAIT = 2e6
"""In seconds: the most that `poll` takes."""


class NodeWorkers:
    """The workers of one ServerApp. Nodes share Flower's actors, so only as many connect as there are of those."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._key = grid, secrets.token_bytes(32)
        self._arrived, self._ready = queue.SimpleQueue[Connection](), list[Connection]()
        self._listener: Listener | None = None
        self._served = False
        self._invited: dict[str, int] = {}
        """The node of each message that has no reply yet."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._admit()
        for worker in self._ready:
            worker.close()
        if self._listener:
            self._listener.close()

    def count(self) -> int:
        """Count the workers, once there is one."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while not self._admit():
            if time.monotonic() > deadline:
                raise FedUnlearnError(f"Flower started no node within {STARTUP_SECONDS:g} s.")
            self._invite()
            time.sleep(LOOK_SECONDS)
        return len(self._ready)

    def attempt(self, jobs: Sequence[Callable[[], Any]], timeout: float | None) -> list[Any]:
        self.count()
        results, errors, todo = [None] * len(jobs), list[BaseException](), list(enumerate(jobs))
        busy, deadline = dict[Connection, int](), timeout and time.monotonic() + timeout
        while (todo and self._ready) or busy:
            for worker in [worker for worker in self._ready if worker not in busy][: len(todo)]:
                busy[worker], job = todo.pop(0)
                with suppress(OSError):  # its reply will then fail too
                    _send(worker, job)
            answered = wait(list(busy), deadline and min(max(0.0, deadline - time.monotonic()), LONGEST_WAIT))
            for worker in [worker for worker in busy if worker in answered or not answered]:
                try:
                    results[busy[worker]], error = pickle.loads(worker.recv_bytes()) if answered else _too_late()
                    errors += [error] if error else []
                except EOFError, OSError:
                    self._ready.remove(worker)
                    worker.close()
                del busy[worker]
        if errors:
            raise errors[0]
        return results

    def _admit(self) -> int:
        while not self._arrived.empty():
            self._ready.append(self._arrived.get())
        return len(self._ready)

    def _invite(self) -> None:
        """Ask nodes to connect. They register, and Ray starts, only after the ServerApp has."""
        for reply in self._grid.pull_messages(list(self._invited)) if self._invited else ():
            del self._invited[reply.metadata.reply_to_message_id]
            if reply.has_error() and not self._served:
                raise FedUnlearnError(f"a node of Flower's could not start a worker: {reply.error.reason}")
        ray = sys.modules.get("ray")
        if not (ray and hasattr(ray, "is_initialized") and ray.is_initialized()):  # it may be half imported
            return
        if not self._listener:
            host = ray.util.get_node_ip_address() if len(ray.nodes()) > 1 else "127.0.0.1"
            self._listener = Listener((host, 0), backlog=socket.SOMAXCONN, authkey=self._key)
            threading.Thread(target=self._accept, args=(self._listener,), name="nodes", daemon=True).start()
        host, port = self._listener.address
        cores, busy = int(ray.cluster_resources().get("CPU", 1)), set(self._invited.values())
        for node in [node for node in sorted(self._grid.get_node_ids()) if node not in busy][: cores - len(busy)]:
            content = RecordDict({WORK: ConfigRecord({"host": host, "port": port, "key": self._key})})
            sent = self._grid.push_messages([Message(content, node, f"query.{WORK}", ttl=LIFETIME)])
            self._invited |= dict.fromkeys(sent, node)

    def _accept(self, listener: Listener) -> None:
        while True:
            try:
                self._arrived.put(_undelayed(listener.accept()))
                self._served = True
            except AuthenticationError, EOFError, ConnectionError:
                continue
            except OSError:
                return


class NodeBackend(WorkerBackend):
    def __init__(self, folder: RunFolder, workers: NodeWorkers) -> None:
        super().__init__(folder)
        self._workers = workers

    def parallelism(self) -> int:
        return self._workers.count()

    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[T | None]:
        return self._workers.attempt(jobs, timeout)


def work(message: Message) -> Message:
    """Do the server's jobs, on a node, until the server hangs up."""
    invitation: Any = message.content[WORK]
    keep_freed_memory()
    process_worker().data.sharers = compute.cores()
    with (
        suppress(EOFError, ConnectionError),
        Client((invitation["host"], invitation["port"]), authkey=invitation["key"]) as server,
    ):
        _undelayed(server)
        while job := server.recv_bytes():
            try:
                outcome: tuple[Any, Exception | None] = pickle.loads(job)(), None
            except Exception as error:
                outcome = None, error
            _send(server, outcome)
    return Message(RecordDict(), reply_to=message)


def _send(connection: Connection, value: object) -> None:
    """Send tensors by value. A connection's own `send` would share their memory, which no other machine can read."""
    connection.send_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def _undelayed(connection: Connection) -> Connection:
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _too_late() -> Any:
    raise TimeoutError
