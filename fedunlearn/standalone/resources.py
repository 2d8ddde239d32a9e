"""Refusing what is too large before it is read or made."""

import os
import resource
from functools import cache
from pathlib import Path

from .errors import Refused

MIB = 2**20
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
SPLIT_IT = "Use part of it, or a file for each client."


def memory() -> int:
    """Measure this machine's memory in bytes, within any limit on the container or the process."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min([_machine_memory(), *(limit for limit in limits if limit > 0)])


def room_for_rows() -> int:
    """Give the size in bytes above which rows are read a batch at a time. The results are the same either way."""
    return memory() // 16


@cache
def _machine_memory() -> int:
    stated = [path.read_text().strip() for path in CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdigit, stated))])


def size(count: float) -> str:
    """Format a number of bytes as megabytes.

    >>> size(2.5e9), size(40_000)
    ('2,500.0 MB', '0.0 MB')
    """
    return f"{count / 1e6:,.1f} MB"


def require_memory(needed: int, what: str, cure: str) -> None:
    if needed > memory():
        raise Refused(f"{what} needs {size(needed)} of memory, and this machine has {size(memory())}. {cure}")


def read_text(path: Path, max_bytes: int) -> str:
    """Read a text file, unless it is too large. It raises what `Path.read_text` does."""
    with path.open("rb") as file:
        if len(data := file.read(max_bytes + 1)) > max_bytes:
            raise Refused(f"{path} is larger than the {max_bytes // MIB} MiB that such a file may be.")
    return data.decode("utf-8-sig")
