"""Workers in forked copies of this process, which start at once, with the data and the user's code in place."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NoReturn

from fedunlearn.processes import die_with_parent
from simulations.engines.packed import Pack
from simulations.engines.worker import Worker

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


class Fork:
    """Packs pass through a file in memory, several times faster than through a pipe, which says whose turn it is."""

    def __init__(self, worker: Worker) -> None:
        self._mailbox = os.fdopen(os.memfd_create("packs"), "r+b", buffering=0)
        self._bell, theirs = Pipe()
        # The copy loses the other threads, and would close what they held, such as a ledger in mid-transaction.
        everything = gc.get_objects()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            self._bell = theirs
            self._serve(worker)
        del everything
        theirs.close()

    def send(self, pack: Pack) -> None:
        self._mailbox.seek(0)
        pickle.dump(pack, self._mailbox, pickle.HIGHEST_PROTOCOL)
        with suppress(ConnectionError):  # `receive` finds out
            self._bell.send_bytes(b"")

    def receive(self, seconds: float | None) -> Pack | None:
        try:
            if not self._bell.poll(seconds):
                return None
            self._bell.recv_bytes()
        except (EOFError, ConnectionError):
            return None
        self._mailbox.seek(0)
        pack: Pack = pickle.load(self._mailbox)
        return pack

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._bell.close()
        self._mailbox.close()

    def _serve(self, worker: Worker) -> NoReturn:
        try:
            die_with_parent(signal.SIGKILL)  # it shares the run's lock
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _drop_sockets(keep=self._bell.fileno())
            gc.freeze()
            worker.restart()
            while (pack := self.receive(None)) is not None:
                answers = worker.run(pack)
                sys.stdout.flush()
                self.send(answers)
        finally:
            os._exit(0)


class Forks:
    LONGEST_WAIT = 2e6
    """Seconds. It is the most that the system's poll takes."""

    def __init__(self, worker: Worker, count: int) -> None:
        self._worker, worker.holdings.sharers = worker, count
        self._forks = [Fork(worker) for _ in range(count)]

    def count(self) -> int:
        return len(self._forks)

    def run(self, packs: Sequence[Pack], timeout: float) -> list[Pack | None]:
        deadline = time.monotonic() + min(timeout, self.LONGEST_WAIT)
        for fork, pack in zip(self._forks, packs, strict=False):
            fork.send(pack)
        answers = [fork.receive(max(0.0, deadline - time.monotonic())) for fork in self._forks[: len(packs)]]
        for position in (position for position, answer in enumerate(answers) if answer is None):
            self._forks.pop(position).close()
            self._forks.insert(position, Fork(self._worker))
        return answers

    def close(self) -> None:
        while self._forks:
            self._forks.pop().close()


def _drop_sockets(keep: int) -> None:
    """A connection that the service closes must really close, and it would not while a copy held it open."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for link in Path("/proc/self/fd").iterdir():
        if int(link.name) not in (0, 1, 2, keep) and link.is_socket():
            os.dup2(nothing, int(link.name))


def keep_freed_memory() -> None:
    """Each round frees and allocates the same tensors. Handing them back to the system costs more than training."""
    for option, value in ((M_TRIM_THRESHOLD, 2**30), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(option, value)
