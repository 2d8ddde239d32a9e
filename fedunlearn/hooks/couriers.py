"""Starting and ending the processes that serve a run's hooks.

Each hook has its own, so that it can hang, fail or draw random numbers with no effect on the run or on another hook.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from fedunlearn.storage.folder import RunFolder
from fedunlearn.system.console import event, logger

NAMES = ("callback", "webhook", "tensorboard")
STDERR = 2
NICENESS = 5
"""Where cores are short, the run's own work goes first."""
UNFINISHED = "hooks.%s has not had every event. It gets the rest when this run next trains, forgets or serves."


@contextmanager
def running(folder: RunFolder, niceness: int = NICENESS) -> Iterator[None]:
    """Serve the hooks that the run's settings name, during the block and for up to `hooks.wait` seconds after it."""
    hooks = folder.settings.hooks
    with ExitStack() as stack:
        couriers = {}
        for name in (name for name in NAMES if getattr(hooks, name)):
            try:
                couriers[name] = stack.enter_context(_courier(folder, name, niceness))
            except OSError as error:
                logger.warning("hooks.%s could not be started: %s.", name, error.strerror)
        try:
            yield
        except Exception:  # a failed request has its event too. An interrupt waits for nobody.
            _finish(couriers, hooks.wait)
            raise
        _finish(couriers, hooks.wait)


def catch_up(folder: RunFolder) -> None:
    """Give the hooks what they have not had, for up to `hooks.wait` seconds."""
    with running(folder, niceness=0):
        pass


@contextmanager
def _courier(folder: RunFolder, name: str, niceness: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-u", "-m", "fedunlearn.hooks.courier", str(folder.path), name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with subprocess.Popen(
        command, 0, env=environment, stdin=subprocess.PIPE, stdout=STDERR, process_group=0
    ) as process:
        try:
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + niceness)
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _finish(couriers: dict[str, subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in couriers.values():
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(b".")
    for name, process in couriers.items():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        if process.returncode != 0:
            logger.warning(UNFINISHED, name, extra=event("hook-unfinished", hook=name))
