"""`python -m fedunlearn.simulations.quiet_flwr ARGS`: the `flwr` command, on a SuperLink that ends with it.

A bare `flwr run` leaves a SuperLink in the background that keeps the first run's folder and environment, installs
the dependencies anew for each run, calls home, and exits with 0 when the run fails. This does none of that.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedunlearn.system import quiet
from fedunlearn.system.processes import child, free_port, wait_for_port


@contextmanager
def superlink() -> Iterator[dict[str, str]]:
    """Start a SuperLink, and yield the environment in which `flwr` uses it."""
    with tempfile.TemporaryDirectory() as scratch:
        port = free_port()
        environment = os.environ | quiet.ray_environment(Path(scratch))
        environment |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "FLWR_HOME": scratch,
            "RAY_ADDRESS": os.environ.get("RAY_ADDRESS", "local"),  # or Ray waits on any cluster that once ran here
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        }
        command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
        with child([*command, "--control-api-address", "127.0.0.1:0"], environment, subprocess.DEVNULL) as process:
            wait_for_port(port, process)
            yield environment


def run(arguments: Sequence[str], folder: Path | None = None, output: int | None = None) -> int:
    """Run the `flwr` command in a folder, and return 0 only if it succeeded and so did every run that it started."""
    with superlink() as environment:
        if code := subprocess.call(["flwr", *arguments], env=environment, cwd=folder, stdout=output):
            return code
        listing = subprocess.check_output(["flwr", "list", "--format", "json"], env=environment)
    states = [run["status"] for run in json.loads(listing)["runs"]]
    print(*states, sep="\n")
    return int(any(state != "finished:completed" for state in states))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the SuperLink ends too
    sys.exit(run(sys.argv[1:]))
