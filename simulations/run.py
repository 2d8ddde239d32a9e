"""A run folder, from Python."""

import getpass
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedunlearn.core import inference
from fedunlearn.data import encoding
from fedunlearn.data.files import read_inputs
from fedunlearn.errors import Refused
from fedunlearn.hooks import couriers
from fedunlearn.hooks.caller import OnEvent, telling
from fedunlearn.hooks.events import Cursor
from fedunlearn.service.federation import POLL_SECONDS, Federation, RelatedAction
from fedunlearn.service.listener import listening
from fedunlearn.serving import copies, output
from fedunlearn.serving.certificate.page import certificate
from fedunlearn.serving.exporting.folder import export_folder
from fedunlearn.serving.generation import generate
from fedunlearn.serving.served import current
from fedunlearn.serving.verification import Claim, Verification, verify_run
from fedunlearn.simulations.app_run import check_app, run_app
from fedunlearn.simulations.backends.table import Engine, find
from fedunlearn.simulations.preflight import Preflight
from fedunlearn.standalone import answers
from fedunlearn.storage import history, naming, outputs, receipts, status
from fedunlearn.storage.app import App
from fedunlearn.storage.folder import Busy, RunFolder
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.history import ModelHistory, Whereabouts
from fedunlearn.storage.request import Found, Request, Target
from fedunlearn.storage.status import Status
from fedunlearn.storage.versions import ModelCopy
from fedunlearn.strategies.admission import Admission
from fedunlearn.strategies.backend import Backend, NobodyOnline
from fedunlearn.strategies.loop import Loop
from fedunlearn.strategies.table import strategy_of
from fedunlearn.strategies.unlearners.choice import unlearner
from fedunlearn.system.plugins import library_call

if TYPE_CHECKING:
    from fedunlearn.evaluation.results import SiteAudit, Study


class Run(Federation):
    """A run, finished or being trained by a live process. `engine` runs any simulated clients' work.

    `app` is the folder of the Flower app that a wrapped run came from. It is simulated again to answer a request.
    `on_event` is told of the rounds and requests that end while a call of this object works or waits.
    """

    def __init__(
        self,
        path: str | Path,
        engine: str | Engine = "local",
        app: str | Path | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        self.folder, self._app, self._on_event = RunFolder(path), Path(app) if app else None, on_event
        if self._app:
            check_app(self.folder, self._app)
        self._engine = find(engine)
        self.admission = Admission(self.folder, self._preflight, self._find_rows)
        self._simulated = Preflight(self.folder)
        self._submitted: dict[str, Cursor] = {}
        """Where the run stood before each request. Another process may answer one before `wait` is called."""

    @property
    def path(self) -> Path:
        return self.folder.path

    def status(self) -> Status:
        return status.read(self.folder)

    def history(self) -> ModelHistory:
        return history.read(self.folder)

    @library_call()
    def trace(self, target: Target) -> Whereabouts:
        return self.admission.locate(target)

    def certificate_page(self, request_id: str) -> str:
        return certificate(self.folder, request_id)

    def stored_names(self, target: Target) -> dict[str, str]:
        return naming.stored_names(self.folder, target)

    @library_call()
    def submit(self, wanted: ForgetRequest) -> Request:
        return self._noted(Cursor.latest(self.folder), self.admission.submit(wanted, _user()))

    def submit_related(self, action: RelatedAction, request_id: str) -> Request:
        self._require_key()
        return self._noted(Cursor.latest(self.folder), self.admission.submit_related(action, request_id, _user()))

    @library_call()
    def wait(self, request_id: str) -> Request:
        """Wait for a request's answer. With no live process on the run, the work is done here."""
        with telling(self.folder, self._on_event, self._submitted.pop(request_id, None)):
            if self._app and not self.folder.is_locked():
                run_app(self.folder, self._app)
            worked = False
            while not (request := self.folder.requests.get(request_id)).finished:
                try:
                    with self.folder.locked(), self._connect() as backend:
                        Loop(self.folder, backend).serve()
                    worked = True
                except Busy:
                    time.sleep(POLL_SECONDS)
                if (request := self.folder.requests.get(request_id)).answered:
                    break
            if worked:  # only now, so that the hooks take nothing from the work
                couriers.catch_up(self.folder)
        return request

    @library_call()
    def serve(self, address: str = "127.0.0.1:8470", certificate: str | Path = "", key: str | Path = "") -> None:
        """Take requests over HTTP until interrupted, without training."""
        receipts.signing_key(self.path)
        tls = {"serve_certificate": str(certificate), "serve_key": str(key)} if certificate or key else {}
        settings = self.folder.settings.model_copy(update={"serve": address, **tls})
        if not self.folder.manifest.deployed:
            self._simulated.check_code()
        with listening(settings) as listener, ExitStack() as hooks, self.folder.locked(), self._connect() as backend:
            hooks.enter_context(couriers.running(self.folder))  # they finish once the lock is free again
            tell = hooks.enter_context(telling(self.folder, self._on_event))
            Loop(self.folder, backend, idle=tell).run(None, listener, self.admission, train=False)

    @library_call()
    def verify(
        self,
        public_key: str | Path | None = None,
        head: str | None = None,
        recompute: bool = False,
        claim: Claim | None = None,
    ) -> Verification:
        """Check the receipts and stored files. With `recompute`, also redo what the server can redo alone."""
        verdict = verify_run(self.folder, public_key, head, claim)
        if verdict.ok and recompute:
            problems = strategy_of(self.folder.settings)(self.folder).recompute()
            return verdict.also("What the server can compute alone was computed again, with the same bytes.", problems)
        return verdict

    @library_call()
    def audit(self, report: str | Path | None = None) -> Study | SiteAudit:
        """Measure the served model against retrains, and write an HTML `report` if one is named.

        A deployed run has no rows here to retrain on, so it gets only what its sites can compute.
        """
        from fedunlearn.simulations.audit import auditing  # its libraries take a second to import

        if report:
            self._check_output(Path(report), ".html")
        return auditing.audit(self.folder, self._engine, Path(report) if report else None)

    @library_call()
    def model(self) -> nn.Module:
        """Build the served model, in evaluation mode. It maps a batch to logits."""
        return current(self.folder).module()

    @library_call()
    def predict(self, data: str | Path | ArrayLike, out: str | Path | None = None) -> NDArray[Any]:
        """Predict for a data file or an array, and save the answers to any `out`.

        They are probabilities, with the sorted classes along the second axis; a regression's numbers in their units;
        or the text that a language model writes after each prompt.
        """
        config = self.folder.config
        if out:
            self._check_output(Path(out), *answers.suffixes(config.data))
        table = read_inputs(data, config.settings, config.data)
        if config.data.generates:
            found = generate(self.model(), table, config.data)
        else:
            found = inference.predictions(config.task, self.model(), encoding.features(table, config.data)).numpy()
        if out:
            answers.Predictions(found, config.data, None if table.numbered else table.ids).save(Path(out))
        return found

    @library_call()
    def export(self, path: str | Path) -> None:
        """Write a folder that predicts from raw input without FedUnlearn, `.safetensors` weights, or a `.pt2` program.

        A name that ends in a slash, or has no suffix, is a folder's.
        """
        if output.names_a_folder(path):
            model = export_folder(self.folder, Path(path))
        else:
            self._check_output(Path(path), ".safetensors", ".pt2", otherwise=", or in / for a folder")
            output.export(Path(path), model := current(self.folder), self.folder.config.data)
        copies.record(self.folder, model, ModelCopy(kind="export", by=_user(), place=str(Path(path).resolve())))

    def _check_output(self, path: Path, *suffixes: str, otherwise: str = "") -> None:
        output.check_target(path, *suffixes, otherwise=otherwise)
        outputs.announce(self.folder, path)

    def _noted(self, before: Cursor, request: Request) -> Request:
        if self._on_event:
            self._submitted[request.id] = before
        return request

    def _connect(self) -> AbstractContextManager[Backend]:
        return nullcontext(NobodyOnline()) if self.folder.manifest.deployed else self._engine(self.folder)

    def _find_rows(self, request: Request) -> Found | None:
        return None if self.folder.manifest.deployed else self._simulated.find_rows(request)

    def _preflight(self, request: Request) -> None:
        self._require_key()
        if request.outcome == "covered":
            return
        if not self.folder.manifest.deployed:
            self._simulated(request)
        elif self._app or App.of(self.folder):
            return  # the request can wait for the app's next start
        elif unlearner(self.folder, request.method).needs_clients(request) and not self.folder.is_locked():
            raise Refused(f"{request.method} needs the sites for this, and the server is not running. Start it first.")

    def _require_key(self) -> None:
        if not self.folder.is_locked():  # or else the holder signs
            receipts.signing_key(self.path)
            self.folder.require_sealed()


def _user() -> str:
    return f"user:{getpass.getuser()}"
