"""Bringing a finished Flower app's clients back up, for `fedunlearn forget --app`."""

import tempfile
from pathlib import Path

import tomli_w

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.simulations import quiet_flwr
from fedunlearn.storage.app import RUN_VARIABLE, App
from fedunlearn.storage.folder import RunFolder
from fedunlearn.system.processes import environment

STDERR = 2


def check_app(folder: RunFolder, project: Path) -> None:
    if not folder.manifest.wrapped:
        raise Refused(f"{folder.path} is not the run of a wrapped Flower app, so it needs no --app.")
    if not (project / "pyproject.toml").is_file():
        raise Refused(f"{project} is not a Flower app: it has no pyproject.toml.")


def run_app(folder: RunFolder, project: Path) -> None:
    """Simulate the app with the run config and the nodes that it had. It serves what waits in the folder, and ends."""
    app, clients = App.of(folder), folder.manifest.clients
    nodes = max([len(clients), *(int(client) + 1 for client in clients if client.isdecimal())])
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "config.toml")).write_text(tomli_w.dumps(app.run_config if app else {}))
        command = [
            "run",
            ".",
            "--stream",
            "--run-config",
            str(config),
            "--federation-config",
            f"num-supernodes={nodes}",
        ]
        with environment({RUN_VARIABLE: str(folder.path)}):
            failed = quiet_flwr.run(command, project, STDERR)
    if failed:
        raise FedUnlearnError(f"the app in {project} failed, as its output shows. What it left undone stays queued.")
