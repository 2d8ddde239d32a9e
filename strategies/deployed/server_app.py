"""The ServerApp of a deployment. It trains on real sites, and stays up to take requests."""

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
from fedunlearn.flower.unpublished import gate
from fedunlearn.flower.unpublished.link import Link
from fedunlearn.hooks import couriers
from fedunlearn.service.listener import listening
from fedunlearn.storage import receipts
from fedunlearn.storage.folder import Busy, RunFolder, is_run
from fedunlearn.strategies import starting
from fedunlearn.strategies.deployed.backend import SiteBackend
from fedunlearn.strategies.deployed.registry import SiteRegistry
from fedunlearn.strategies.deployed.survey import survey
from fedunlearn.strategies.loop import Loop
from fedunlearn.system.console import event, logger

app = ServerApp()


@app.main()
def main(link: Grid, context: Context) -> None:
    if not isinstance(link, Link):
        raise Refused("this ServerApp is started by `fedunlearn deploy server`.")
    deployment = Deployment(str(context.run_config["folder"]))
    experiment, sites = deployment.experiment(), SiteRegistry(deployment, link)
    trust = ssl.create_default_context(cafile=deployment.path / AUTHORITY)
    with gate.serving(sites.session_of, int(context.run_config["gate"]), link.address, trust), sites.following():
        if not is_run(deployment.run):
            with listening(experiment.settings):  # so that a bad address is refused before sites are awaited
                pass
            found = survey(experiment, sites)
            RunFolder.create(deployment.run, starting.plan(experiment, found, deployed=True), found.descriptions)
        folder = RunFolder(deployment.run)
        receipts.signing_key(folder.path)
        with _locked(folder):
            starting.resume(folder, experiment)
            backend = SiteBackend(folder, sites)
            if deployment.takes_new_sites():
                sites.on_change = backend.extend_roster
                sites.reread()
            with couriers.running(folder):
                _train_and_serve(Loop(folder, backend))


def _train_and_serve(loop: Loop) -> None:
    settings = loop.folder.settings
    test = ClientFiles(settings, loop.folder.config.home).test
    test(loop.folder.config.data)  # a bad file is refused before training, not after it
    with listening(settings) as listener:
        try:
            loop.run(test, listener)
            return
        except FedUnlearnError as error:  # it would fail again, and what has been trained must stay erasable
            logger.error("Training has stopped: %s", error, extra=event("training-failed"))
    with listening(settings) as listener:
        loop.run(test, listener, train=False)


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    """Wait for the run's lock. A `fedunlearn forget` may have taken the run while the server was down."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(folder.locked())
                break
            except Busy as error:
                logger.warning("%s", error)
                time.sleep(2)
        yield
