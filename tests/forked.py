"""Processes that are forked from one that has imported FedUnlearn, as a new interpreter takes seconds to."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fedunlearn import cli

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["fedunlearn.simulations.training", "fedunlearn.strategies.unlearners.table", "pytest"])


def run_command(command, cwd, env):
    """As `subprocess.run` does for the `fedunlearn` command."""
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("out", "err")]
        (process := CONTEXT.Process(target=_command, args=(command, cwd, env, streams))).start()
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in streams))


def _command(command, cwd, env, streams):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate([os.devnull, *streams]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    sys.argv = command
    try:
        cli.main()
    finally:
        atexit._run_exitfuncs()
