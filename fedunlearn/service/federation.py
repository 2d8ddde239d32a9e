"""The operations that an operator has on a federation, whether it is a local folder or a service elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.storage import naming
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.history import ModelHistory, Whereabouts
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.status import Status

OneOrMany = str | int | Iterable[str | int] | None
RelatedAction = Literal["restore", "commit"]
POLL_SECONDS = 0.05


class Federation(ABC):
    def forget(
        self,
        client: OneOrMany = None,
        *,
        samples: OneOrMany = None,
        subject: OneOrMany = None,
        label: str | int | None = None,
        transfer_rows: OneOrMany = None,
        reference: str | None = None,
        method: str | None = None,
        hold: bool = False,
        dry_run: bool = False,
        **options: float | str | None,
    ) -> Request:
        """Forget clients, `samples` of one client, people (`subject`), a class (`label`) or transfer rows.

        It returns the receipt, which keeps your own `reference`. `options` are the method's own.
        """
        target = _target(client, samples, subject, label, transfer_rows)
        how = {"reference": reference, "method": method, "hold": hold, "dry_run": dry_run}
        return self.answer(ForgetRequest.checked(**target, **how, **options))

    def answer(self, wanted: ForgetRequest) -> Request:
        request = self.submit(wanted)
        try:
            return request if wanted.dry_run else self._receipt(request)
        except Refused as error:  # a site knows the ids that it lacks by their hashes alone
            raise Refused(naming.in_callers_words(str(error), self.stored_names(wanted.target))) from None

    def locate(
        self,
        client: OneOrMany = None,
        *,
        samples: OneOrMany = None,
        subject: OneOrMany = None,
        label: str | int | None = None,
    ) -> Whereabouts:
        """Find which clients have a target, and which versions of the model learnt from it. Nothing is changed."""
        return self.trace(ForgetRequest.checked(**_target(client, samples, subject, label)).target)

    def certificate(self, request_id: str, out: str | Path | None = None) -> str:
        """Make the signed, printable page for a finished request, and save it to any `out`."""
        if out and (Path(out).suffix.lower() != ".html" or not Path(out).absolute().parent.is_dir()):
            raise Refused(f"cannot write {out}: name an .html file in a folder that exists.")
        page = self.certificate_page(request_id)
        if out:
            Path(out).write_bytes(page.encode())
        return page

    def restore(self, request_id: str) -> Request:
        """Lift a suppression, or undo an erasure that is on hold."""
        return self._receipt(self.submit_related("restore", request_id))

    def commit(self, request_id: str) -> Request:
        """End an erasure's hold: delete the old state for good."""
        return self._receipt(self.submit_related("commit", request_id))

    @property
    def model_sha256(self) -> str | None:
        return self.status().model_sha256

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def history(self) -> ModelHistory:
        """List every model that has been served, with its copies, and say which must be withdrawn."""

    @abstractmethod
    def trace(self, target: Target) -> Whereabouts: ...

    @abstractmethod
    def certificate_page(self, request_id: str) -> str: ...

    @abstractmethod
    def stored_names(self, target: Target) -> dict[str, str]:
        """Give the keyed hash under which the run stores each id in a target."""

    @abstractmethod
    def submit(self, wanted: ForgetRequest) -> Request:
        """Queue a request without waiting. It is on disk, and its target is barred, when this returns."""

    @abstractmethod
    def submit_related(self, action: RelatedAction, request_id: str) -> Request: ...

    @abstractmethod
    def wait(self, request_id: str) -> Request:
        """Return the request once it is done, has failed, or waits for clients that are away."""

    def _receipt(self, request: Request) -> Request:
        receipt = request if request.finished else self.wait(request.id)
        if receipt.waits_for:
            raise FedUnlearnError(f"request {receipt.id} is waiting, and its target is barred: {receipt.waits_for}")
        if receipt.state == "failed":
            kind = Refused if receipt.outcome == "void" else FedUnlearnError
            raise kind(f"request {receipt.id} failed: {receipt.error} It published no model, and can be made again.")
        return receipt


def _target(
    client: OneOrMany, samples: OneOrMany, subject: OneOrMany, label: str | int | None, transfer_rows: OneOrMany = None
) -> dict[str, object]:
    ids = {"clients": client, "samples": samples, "subjects": subject, "transfer_rows": transfer_rows}
    return {"label": None if label is None else str(label), **{part: _texts(names) for part, names in ids.items()}}


def _texts(names: OneOrMany) -> list[str] | None:
    if names is None:
        return None
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]
