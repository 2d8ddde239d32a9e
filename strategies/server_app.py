"""The ServerApp of a deployment. It trains on real sites, and stays up to take requests."""

import logging
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedunlearn.data.client_files import ClientFiles
from fedunlearn.deployment.authority import AUTHORITY
from fedunlearn.deployment.folder import Deployment
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger import receipts
from fedunlearn.ledger.folder import Busy, RunFolder, is_run
from fedunlearn.service.listener import listening
from strategies import starting
from strategies.deployed import gate
from strategies.deployed.grid import SiteGrid
from strategies.deployed.link import Link
from strategies.deployed.survey import survey
from strategies.deployed.switchboard import Switchboard
from strategies.loop import Loop

logger = logging.getLogger("fedunlearn")

app = ServerApp()


@app.main()
def main(link: Grid, context: Context) -> None:
    if not isinstance(link, Link):
        raise Refused("this ServerApp is started by `fedunlearn deploy server`.")
    deployment = Deployment(str(context.run_config["folder"]))
    experiment, sites = deployment.experiment(), Switchboard(deployment, link)
    trust = ssl.create_default_context(cafile=deployment.path / AUTHORITY)
    with gate.serving(sites.line_of, int(context.run_config["gate"]), link.address, trust), sites.following():
        if not is_run(deployment.run):
            with listening(experiment.settings):  # so that a bad address is refused before sites are awaited
                pass
            found = survey(experiment, sites)
            RunFolder.create(deployment.run, starting.plan(experiment, found, deployed=True), found.descriptions)
        folder = RunFolder(deployment.run)
        receipts.signing_key(folder.path)
        with _held(folder):
            starting.resume(folder, experiment)
            grid = SiteGrid(folder, sites)
            if deployment.takes_new_sites():
                sites.on_change = grid.extend_roster
                sites.reread()
            _train_and_serve(Loop(folder, grid))


def _train_and_serve(loop: Loop) -> None:
    settings = loop.folder.settings
    test = ClientFiles(settings, loop.folder.brief.home).test
    test(loop.folder.brief.data)  # a bad file is refused before training, not after it
    with listening(settings) as listener:
        try:
            loop.run(test, listener)
            return
        except FedUnlearnError as error:  # it would fail again, and what has been trained must stay erasable
            logger.error("Training has stopped: %s", error, extra={"fields": {"event": "training-failed"}})
    with listening(settings) as listener:
        loop.run(test, listener, train=False)


@contextmanager
def _held(folder: RunFolder) -> Iterator[None]:
    """A `fedunlearn forget` may have taken the run while the server was down."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(folder.hold())
                break
            except Busy as error:
                logger.warning("%s", error)
                time.sleep(2)
        yield
