"""What `flwr run .` starts: the same training and erasure, on Flower's own simulation."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedunlearn.console import log_to_stderr
from fedunlearn.errors import Refused
from simulations.demo import demo, unused
from simulations.engines.nodes import PACK, Nodes
from simulations.engines.packed import PackedGrid
from simulations.engines.packs import pack, unpack
from simulations.engines.table import Engine
from simulations.engines.worker import Worker
from simulations.run import Run
from simulations.training import train

EXPERIMENT = "experiment.toml"

server_app = ServerApp()
client_app = ClientApp()

_worker = cache(Worker)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    log_to_stderr()
    settings = dict(context.run_config)
    out, compare = Path(str(settings.pop("out")) or unused(Path("runs/flower"))), settings.pop("demo")
    if compare and settings["scenario.name"] == "backdoor":
        print(demo(out, None, settings, _engine(grid)))
    else:
        _report(train(out=out, settings=settings, engine=_engine(grid)))


def project_server(bundle: Path) -> ServerApp:
    """The ServerApp of a project from `fedunlearn new`. `bundle` is Flower's copy of the project's sources."""
    app = ServerApp()

    @app.main()
    def train_project(grid: Grid, context: Context) -> None:
        log_to_stderr()
        settings = {key: value for key, value in context.run_config.items() if value != ""}
        home = project_home(bundle, Path(str(settings.pop("home", ""))))
        out = home / str(settings.pop("out", unused(home / "runs" / "flower")))
        _report(train(home / EXPERIMENT, out=out, settings=settings, engine=_engine(grid)))

    return app


def project_home(bundle: Path, stated: Path) -> Path:
    """The folder that was bundled. Flower's working folder may be another project's, so the sources must match."""
    sources = [bundle / EXPERIMENT, *bundle.glob("*.py")]
    home = stated.absolute() if stated.is_dir() else Path.cwd()
    if not all(
        (home / file.name).is_file() and (home / file.name).read_bytes() == file.read_bytes() for file in sources
    ):
        raise Refused(f"this project is not the one in {stated}. Set `home` in its pyproject.toml to its own folder.")
    return home


def _engine(grid: Grid) -> Engine:
    return lambda folder: nullcontext(PackedGrid(folder, Nodes(grid)))


def _report(run: Run) -> None:
    print(f"Trained model {run.model_sha256}. The run is in {run.path}")


@client_app.query(PACK)
def run_pack(message: Message, context: Context) -> Message:
    return Message(pack(_worker().run(unpack(message.content))), reply_to=message)
