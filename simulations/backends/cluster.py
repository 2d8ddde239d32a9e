"""Starting Ray, or joining one that runs, without letting it call anybody."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedunlearn.errors import Refused
from fedunlearn.system import quiet
from fedunlearn.system.processes import environment

ADDRESS = "RAY_ADDRESS"
LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextmanager
def joined_ray() -> Iterator[Any]:
    """The caller's own Ray if it has started one, or the cluster at `RAY_ADDRESS`, or else a private one."""
    address = os.environ.get(ADDRESS) or "local"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        switches = quiet.ray_environment(Path(scratch))
        if address != "local":  # its nodes must reach this process, and its access token is in the real home
            del switches[LOOPBACK_ONLY], switches["HOME"]
        with environment(switches):
            import ray  # it reads some of the switches on import

            if not ray.is_initialized():
                try:
                    _knock(address)
                    ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
                except (OSError, ValueError, RuntimeError) as error:
                    raise Refused(f'cannot use Ray at "{address}" ({ADDRESS}): {error}') from None
                cleanup.callback(ray.shutdown)
        yield ray


def real_home() -> str | None:
    """A private Ray is started with a scratch home, and users' code needs the real one."""
    return None if os.environ.get(ADDRESS, "local") not in ("", "local") else str(Path.home())


def restore_home(home: str | None) -> None:
    if home:
        os.environ["HOME"] = home


def _knock(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    host, colon, port = address.rpartition("://")[2].rpartition(":")
    if colon:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
