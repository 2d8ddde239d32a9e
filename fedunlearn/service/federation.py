"""The operations that an operator has on a federation, whether it is a local folder or a service elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.request import Request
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
        label: str | int | None = None,
        transfer_rows: OneOrMany = None,
        method: str | None = None,
        hold: bool = False,
        dry_run: bool = False,
        **options: float | str | None,
    ) -> Request:
        """Forget clients, `samples` of one client, a class (`label`) or transfer rows, and return the receipt.

        `options` are the method's own.
        """
        target = {"clients": _texts(client), "samples": _texts(samples), "transfer_rows": _texts(transfer_rows)}
        label = None if label is None else str(label)
        return self.answer(
            ForgetRequest.checked(**target, label=label, method=method, hold=hold, dry_run=dry_run, **options)
        )

    def answer(self, wanted: ForgetRequest) -> Request:
        request = self.submit(wanted)
        return request if wanted.dry_run else self._receipt(request)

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


def _texts(names: OneOrMany) -> list[str] | None:
    if names is None:
        return None
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]
