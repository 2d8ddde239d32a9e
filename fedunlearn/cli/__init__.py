"""The `fedunlearn` command. Each subcommand imports its heavy parts only when it runs."""

import atexit
import gc
import os
import sqlite3
import sys

import typer

from fedunlearn.cli import checks, deploy, inspection, records, requests, runs
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.system.console import log_to_stderr
from fedunlearn.system.processes import keep_freed_memory

app = typer.Typer(
    help="Train federated models and make them forget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    checks.demo,
    runs.new,
    inspection.inspect,
    runs.train,
    requests.forget,
    requests.restore,
    requests.commit,
    runs.status,
    records.locate,
    records.history,
    records.certificate,
    runs.predict,
    runs.export,
    checks.audit,
    checks.compare,
    checks.verify,
    requests.serve,
    requests.token,
):
    app.command(cls=requests.WithMethodOptions if command is requests.forget else None)(command)
app.add_typer(deploy.app, name="deploy")


def main() -> None:
    log_to_stderr()
    keep_freed_memory()
    gc.set_threshold(100_000)  # or a sixth of the time to import torch goes into collections
    atexit.register(gc.freeze)  # collecting torch's objects one last time takes a quarter of a short command
    try:
        app()
    except (FedUnlearnError, OSError, sqlite3.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)
    except MemoryError:
        print(
            "Error: this machine's memory ran out. The run is as it was after its last finished step.", file=sys.stderr
        )
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == 130:  # interrupted: a simulated client may still be inside torch, which aborts on exit
            os._exit(130)
        raise
