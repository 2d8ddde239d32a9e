"""Keeps a group of programs running. When one ends they all start again, since all that matters is on disk."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from fedunlearn.errors import Refused
from fedunlearn.storage import disk
from fedunlearn.system import quiet
from fedunlearn.system.console import log_to_stderr, logger, structure_log
from fedunlearn.system.processes import child
from fedunlearn.system.rate_limiter import RateLimiter

REFUSAL = "refusal"
"""The file in which one of our own programs says why starting again would not help."""
MAX_PAUSE, STEADY_SECONDS = 30.0, 20.0
MAX_LINE_LENGTH, MAX_LINES = 1000, 200
"""The SuperLink prints an error for each bad call, and quotes in it what the site sent."""


class Group:
    """Programs that live and end together, with a scratch folder that lasts as long as they do."""

    def __init__(self, scratch: Path, stack: ExitStack) -> None:
        self.scratch, self._stack = scratch, stack
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._restarts_on_error: set[str] = set()
        self._erred: set[str] = set()
        self.secret = scratch / "secret"
        """Without it, other users of the machine could take Flower's tasks, and with them the messages."""
        disk.write(self.secret, secrets.token_hex(32).encode())
        direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        # Flower's own variables could open further ports, or change the size of its chunks.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
        self._environment |= quiet.SWITCHES | {"FLWR_HOME": str(scratch), "FLWR_LOG_LEVEL": "ERROR", "no_proxy": direct}

    def start(self, name: str, command: Sequence[str]) -> None:
        """Start another project's program. What it prints goes into our log."""
        process = self._running[name] = self._stack.enter_context(child(command, self._environment, subprocess.PIPE))
        threading.Thread(target=self._relay, args=(name, process.stdout), daemon=True).start()

    def start_flower(self, name: str, *arguments: object) -> None:
        """Start a Flower program that runs no apps, so that no code which reaches it over the network is ever run."""
        program = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
        isolation = ["--isolation", "process", "--superexec-auth-secret-file", str(self.secret)]
        self.start(name, [program or name, *isolation, *map(str, arguments)])

    def start_module(self, module: str, *arguments: object) -> None:
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        self._running[module] = self._stack.enter_context(child(command, self._environment))

    def restart_on_error(self, name: str) -> None:
        self._restarts_on_error.add(name)

    def first_to_end(self) -> tuple[str, str]:
        """Wait for a program to end, and return its name and what became of it."""
        while True:
            for name, process in self._running.items():
                if process.poll() is not None:
                    return name, f"ended with code {process.returncode}"
                if name in self._restarts_on_error and name in self._erred:
                    return name, "reported an error"
            time.sleep(0.1)

    def _relay(self, name: str, output: IO[bytes]) -> None:
        limiter, extra = RateLimiter(MAX_LINES, seconds=600), {"fields": {"program": name}}
        with output:
            for raw in output:
                line = re.sub(r"\x1b\[\d+m", "", raw.decode(errors="replace")).strip()
                if line and not line.startswith("INFO"):
                    if limiter.take():
                        logger.warning("%s", line[:MAX_LINE_LENGTH], extra=extra)
                    elif limiter.refused == 1:
                        logger.warning("%s prints too much. Some of it is left out.", name, extra=extra)
                if line.startswith(("ERROR", "Traceback")):
                    self._erred.add(name)


def supervise(home: Path, start: Callable[[Group], None]) -> None:
    """Keep a group running until interrupted or terminated. Only one supervisor at a time may use `home`."""
    structure_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pause, scratch = 0.0, home / "scratch"
    with _lock(home), suppress(KeyboardInterrupt):
        while True:
            shutil.rmtree(scratch, ignore_errors=True)  # left by a kill
            scratch.mkdir(mode=0o700)
            with ExitStack() as stack:
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                group = Group(scratch, stack)
                start(group)
                started = time.monotonic()
                name, reason = group.first_to_end()
                if (scratch / REFUSAL).exists():
                    raise Refused((scratch / REFUSAL).read_text())
            pause = 0.5 if time.monotonic() - started > STEADY_SECONDS else min(2 * pause or 0.5, MAX_PAUSE)
            fields = {"event": "restarting", "program": name}
            logger.warning("%s %s. Starting again in %g s.", name, reason, pause, extra={"fields": fields})
            time.sleep(pause)


@contextmanager
def supervised(secret: Path) -> Iterator[None]:
    """Run the block as one of our own programs: log as its supervisor does, and hand any refusal up to it."""
    log_to_stderr()
    structure_log()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Flower's way to end it, which shells' `&` turns off
    try:
        yield
    except Refused as error:
        disk.write(secret.with_name(REFUSAL), str(error).encode())
        sys.exit(2)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        logger.exception("Stopped by %s: %s", type(error).__name__, error)
        sys.exit(1)


def _lock(home: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(home / "supervisor.lock", mode=0o600).acquire(timeout=1)
    except Timeout:
        raise Refused(f"another process is already running from {home}. Stop it first.") from None
