"""Starting the programs that Flower is made of, and making sure that they end."""

import ctypes
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedunlearn.errors import FedUnlearnError

START_SECONDS, STOP_SECONDS = 60, 5
PR_SET_PDEATHSIG, MFD_CLOEXEC, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, 1, -1, -4, -8

_libc = ctypes.CDLL(None, use_errno=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def die_with_parent(by: signal.Signals) -> None:
    _libc.prctl(PR_SET_PDEATHSIG, int(by))


def memory_file() -> IO[bytes]:
    """Open a file that lies in memory alone. Many builds of Python lack `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"fedunlearn", MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b", buffering=0)


@contextmanager
def child(
    command: Sequence[str], environment: Mapping[str, str], output: int | IO[Any] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program in a process group of its own, which ends with the block; on Linux, even if we are killed.

    A pipe takes both of its streams, as `stdout`.
    """
    tie = partial(die_with_parent, signal.SIGTERM) if sys.platform == "linux" else None
    errors = subprocess.STDOUT if output == subprocess.PIPE else output
    process = subprocess.Popen(command, env=environment, stdout=output, stderr=errors, process_group=0, preexec_fn=tie)
    try:
        yield process
    finally:
        groups = {process.pid, *_groups_under(process.pid)}
        for ending in (signal.SIGTERM, signal.SIGKILL):
            for group in groups:
                with suppress(ProcessLookupError):
                    os.killpg(group, ending)
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)


def _groups_under(pid: int) -> Iterator[int]:
    """List the process groups of a process's descendants. A SuperLink gives its apps groups of their own."""
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # it has just ended
            for descendant in map(int, listing.read_text().split()):
                yield from (os.getpgid(descendant), *_groups_under(descendant))


def wait_for_port(port: int, process: subprocess.Popen[bytes] | None = None) -> None:
    deadline = time.monotonic() + START_SECONDS
    while (process is None or process.poll() is None) and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.1)
    raise FedUnlearnError(f"{process.args if process else 'Flower'!r} did not start listening on port {port}.")


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for as long as the block lasts."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def keep_freed_memory() -> None:
    """Stop the allocator from handing memory back, which costs more than training a small model does.

    It cannot be undone, so it is only for a process that FedUnlearn has to itself.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_TRIM_THRESHOLD, 2**30), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            _libc.mallopt(option, value)
