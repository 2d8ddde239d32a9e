"""What `flwr run .` starts: the same training and erasure, on Flower's own simulation."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedunlearn.console import log_to_stderr
from fedunlearn.ledger.folder import RunFolder
from simulations.demo import demo, unused
from simulations.engines.nodes import PACK, Nodes
from simulations.engines.packed import PackedGrid
from simulations.engines.worker import Worker
from simulations.training import train

server_app = ServerApp()
client_app = ClientApp()

_worker = cache(Worker)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    def engine(folder: RunFolder) -> nullcontext[PackedGrid]:
        return nullcontext(PackedGrid(folder, Nodes(grid)))

    log_to_stderr()
    settings = dict(context.run_config)
    out, compare = Path(str(settings.pop("out")) or unused(Path("runs/flower"))), settings.pop("demo")
    if compare and settings["scenario.name"] == "backdoor":
        print(demo(out, None, settings, engine))
    else:
        run = train(out=out, settings=settings, engine=engine)
        print(f"Trained model {run.model_sha256}. The run is in {run.path}")


@client_app.query(PACK)
def run_pack(message: Message, context: Context) -> Message:
    return Message(_worker().run(message.content), reply_to=message)
