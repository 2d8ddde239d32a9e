"""The process that serves one hook: `python -m fedunlearn.hooks.courier RUN HOOK`.

A byte on its standard input tells it to finish, and the end of that input that its parent has died.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedunlearn.errors import FedUnlearnError
from fedunlearn.hooks import events
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.outputs import HOOKS
from fedunlearn.system import plugins
from fedunlearn.system.console import event, log_to_stderr, logger, structure_log

POLL_SECONDS = 0.25
STORE_SECONDS = 5.0
"""How long rounds may be told before the cursor is stored. Each write to the ledger delays the loop's own."""
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 300.0
LAST_TRIES = 3
"""How often a hook may fail once the run's own work has ended."""
CatchUp = Callable[[], bool]
"""Delivers some of what a hook has not yet had, and says whether there was any."""


def serve(folder: RunFolder, hook: str, finishing: threading.Event) -> bool:
    """Keep a hook up to date until told to finish, and say whether it then has had everything."""
    (folder.path / HOOKS).mkdir(mode=0o700, exist_ok=True)
    lock, catch_up = FileLock(folder.path / HOOKS / f"{hook}.lock", mode=0o600), None
    failures, last_failures = 0, 0
    while last_failures < LAST_TRIES:
        last, started = finishing.is_set(), time.monotonic()
        if not lock.is_locked and not _takes(lock):  # the courier of an earlier command is still at work
            continue
        try:
            catch_up = catch_up or _open(folder, hook, finishing)
            more, failures, last_failures = catch_up(), 0, 0
        except (Exception, SystemExit) as error:
            _report(hook, error, first=not failures)
            pause = min(FIRST_PAUSE * 2 ** min(last_failures if last else failures, 30), LONGEST_PAUSE)
            failures, last_failures = failures + 1, last_failures + last
            if last_failures < LAST_TRIES:
                (time.sleep if last else finishing.wait)(pause)
            continue
        if last and not more:
            return True
        finishing.wait(started + POLL_SECONDS - time.monotonic())
    return False


def _takes(lock: FileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=POLL_SECONDS)
    return lock.is_locked


def _report(hook: str, error: BaseException, first: bool) -> None:
    ours, fields = isinstance(error, FedUnlearnError), event("hook-failed", hook=hook)
    reason, trace = error if ours else type(error).__name__, error if first and not ours else None
    logger.warning("hooks.%s failed, and will be tried again: %s", hook, reason, exc_info=trace, extra=fields)


def _open(folder: RunFolder, hook: str, finishing: threading.Event) -> CatchUp:
    if hook == "tensorboard":
        from fedunlearn.hooks.board import Board

        return Board(folder).catch_up
    if hook == "webhook":
        from fedunlearn.hooks.webhook import Poster

        return Telling(folder, hook, Poster(folder), finishing)
    if folder.manifest.deployed and not folder.manifest.wrapped:  # the run's home there is what sites are given
        sys.path.append(str(folder.path.parent))
    return Telling(folder, hook, plugins.load(folder.settings.hooks.callback or "", folder.config.home), finishing)


class Telling:
    """Hands events to a receiver in order. The cursor moves past one only when the receiver has taken it."""

    def __init__(
        self, folder: RunFolder, hook: str, receiver: Callable[[events.Event], object], finishing: threading.Event
    ) -> None:
        self._folder, self._hook, self._receiver, self._finishing = folder, hook, receiver, finishing
        self._cursor = self._stored = events.Cursor.stored(folder, hook)
        self._due = time.monotonic() + STORE_SECONDS

    def __call__(self) -> bool:
        """Tell events for a moment. The rest are read again, as an erasure may have changed them by then."""
        start, deadline = self._cursor, time.monotonic() + POLL_SECONDS
        try:
            for each, cursor in events.after(self._folder, start):
                self._receiver(each)
                self._cursor = cursor
                if time.monotonic() > deadline:
                    break
        finally:
            pressing = self._finishing.is_set() or self._cursor.receipt != self._stored.receipt
            if self._cursor != self._stored and (pressing or time.monotonic() > self._due):
                self._cursor.store(self._folder, self._hook)
                self._stored, self._due = self._cursor, time.monotonic() + STORE_SECONDS
        return self._cursor != start


def _follow(parent: int, finishing: threading.Event) -> None:
    while os.read(parent, 1):
        finishing.set()
    os._exit(1)


def main(run: Path, hook: str) -> None:
    parent, finishing = os.dup(0), threading.Event()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # for a callback, and any program that it starts
    threading.Thread(target=_follow, args=(parent, finishing), daemon=True).start()
    folder = RunFolder(run)
    log_to_stderr()
    if folder.settings.serve:
        structure_log()
    sys.exit(0 if serve(folder, hook, finishing) else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
