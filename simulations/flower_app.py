"""What `flwr run .` starts: the same training and erasure, on Flower's own simulation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedunlearn.errors import Refused
from fedunlearn.simulations.backends.nodes import WORK, NodeBackend, NodeWorkers, work
from fedunlearn.simulations.backends.table import Engine
from fedunlearn.simulations.demo import demo, unused
from fedunlearn.simulations.run import Run
from fedunlearn.simulations.training import train
from fedunlearn.system.console import log_to_stderr

EXPERIMENT = "experiment.toml"

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    log_to_stderr()
    settings = dict(context.run_config)
    out, compare = Path(str(settings.pop("out")) or unused(Path("runs/flower"))), settings.pop("demo")
    with _engine(grid) as engine:
        if compare and settings["scenario.name"] == "backdoor":
            print(demo(out, None, settings, engine))
        else:
            _report(train(out=out, settings=settings, engine=engine))


def project_server(bundle: Path) -> ServerApp:
    """Make the ServerApp of a project from `fedunlearn new`. `bundle` is Flower's copy of the project's sources."""
    app = ServerApp()

    @app.main()
    def train_project(grid: Grid, context: Context) -> None:
        log_to_stderr()
        settings = {key: value for key, value in context.run_config.items() if value != ""}
        home = project_home(bundle, Path(str(settings.pop("home", ""))))
        out = home / str(settings.pop("out", unused(home / "runs" / "flower")))
        with _engine(grid) as engine:
            _report(train(home / EXPERIMENT, out=out, settings=settings, engine=engine))

    return app


def project_home(bundle: Path, stated: Path) -> Path:
    """Find the folder that was bundled. Flower's working folder may be another project's, so the sources must match."""
    home = stated.absolute() if stated.is_dir() else Path.cwd()
    copies = {home / file.name: file for file in (bundle / EXPERIMENT, *bundle.glob("*.py"))}
    if not all(own.is_file() and own.read_bytes() == copy.read_bytes() for own, copy in copies.items()):
        raise Refused(f"this project is not the one in {stated}. Set `home` in its pyproject.toml to its own folder.")
    return home


@contextmanager
def _engine(grid: Grid) -> Iterator[Engine]:
    with NodeWorkers(grid) as workers:
        yield lambda folder: nullcontext(NodeBackend(folder, workers))


def _report(run: Run) -> None:
    print(f"Trained model {run.model_sha256}. The run is in {run.path}")


@client_app.query(WORK)
def answer(message: Message, context: Context) -> Message:
    return work(message)
