"""A run, from Python."""

import getpass
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedunlearn.data import encoding, files
from fedunlearn.data.sources import open_source
from fedunlearn.data.table import Table, row_numbers
from fedunlearn.errors import Refused
from fedunlearn.ledger import receipts, status
from fedunlearn.ledger.folder import Busy, RunFolder
from fedunlearn.ledger.request import Request, ask_to_forget
from fedunlearn.ledger.status import Status
from fedunlearn.models.inference import logits
from fedunlearn.serving import output
from fedunlearn.serving.served import Served, served
from simulations.engines.table import Engine, find
from strategies import admission
from strategies.loop import Loop
from strategies.unlearners.table import UNLEARNERS

POLL_SECONDS = 0.05


class Run:
    """A run folder, whether it is finished or a live process is training it."""

    def __init__(self, path: str | Path, engine: str | Engine = "local") -> None:
        self.folder = RunFolder(path)
        self._connect = find(engine)

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def model_sha256(self) -> str | None:
        return self.status().model_sha256

    def status(self) -> Status:
        return status.read(self.folder)

    def forget(
        self, client: str | int | Iterable[str | int], *, method: str | None = None, replay: int | None = None
    ) -> Request:
        """Forget one client or several, and return the signed receipt."""
        return self.submit(ask_to_forget(client, method=method, replay=replay))

    def consider(self, request: Request) -> Request:
        """The request as it would be accepted, or the refusal that it would get. Nothing is written."""
        request = admission.consider(self.folder, request)
        if not request.finished:
            receipts.signing_key(self.path)
            if UNLEARNERS[str(request.method)].needs_clients:
                remaining = self.folder.standing().eligible.difference(request.target.whole_clients)
                open_source(self.folder.settings).holding(min(remaining), self.folder.brief.data)
        return request

    def submit(self, request: Request) -> Request:
        """Queue a request and wait for its receipt. With no live process on the run, do the work here."""
        self.consider(request)
        request = admission.accept(self.folder, request.but(asked_by=f"user:{getpass.getuser()}"))
        while not (request := self.folder.requests.get(request.id)).finished:
            try:
                with self.folder.hold(), self._connect(self.folder) as grid:
                    Loop(self.folder, grid).serve()
            except Busy:
                time.sleep(POLL_SECONDS)
        return request.or_raise()

    def model(self) -> nn.Module:
        """The served model, in evaluation mode. It maps a batch to logits."""
        return self._served().module()

    def predict(self, data: str | Path | ArrayLike, out: str | Path | None = None) -> NDArray[np.float32]:
        """Probabilities, rows × sorted classes, for a data file or an array; also saved to `out` if given."""
        schema = self.folder.brief.data
        if out:
            output.check_target(Path(out), ".npy", ".csv")
        if isinstance(data, str | Path):
            contents = files.read(data, self.folder.settings.data)
            table = contents.test or contents.rows
        else:
            x: NDArray[Any] = np.atleast_1d(data)
            table = Table("the array", x, None, row_numbers(len(x)))
        probabilities = logits(self.model(), encoding.features(table, schema)).softmax(1).numpy()
        if out:
            output.write_predictions(Path(out), probabilities, schema)
        return probabilities

    def export(self, path: str | Path) -> None:
        """Write `.safetensors` weights, or a `.pt2` program that `torch.export.load` opens without FedUnlearn."""
        output.check_target(Path(path), ".safetensors", ".pt2")
        output.export(Path(path), self._served(), self.folder.brief.data)

    def _served(self) -> Served:
        model = served(self.folder)
        if not model.tensors:
            raise Refused(f"{self.path} has no model yet. Train it first.")
        return model
