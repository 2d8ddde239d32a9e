"""What an operator can ask of a federation, whether it is a folder on this machine or a service elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.ask import Ask
from fedunlearn.ledger.request import Request
from fedunlearn.ledger.status import Status

Names = str | int | Iterable[str | int] | None
Sequel = Literal["restore", "commit"]
POLL_SECONDS = 0.05


class Federation(ABC):
    def forget(
        self,
        client: Names = None,
        *,
        samples: Names = None,
        label: str | int | None = None,
        transfer_rows: Names = None,
        method: str | None = None,
        effort: float | None = None,
        replay: int | None = None,
        curvature: str | None = None,
        hold: bool = False,
        epsilon: float | None = None,
        delta: float | None = None,
        dry_run: bool = False,
    ) -> Request:
        """Forget clients, `samples` of one client, a class (`label`) or transfer rows, and return the receipt."""
        target = {"clients": client, "samples": samples, "transfer_rows": transfer_rows}
        return self.answer(
            Ask.checked(
                **{name: _texts(names) for name, names in target.items()},
                label=None if label is None else str(label),
                method=method, effort=effort, replay=replay, curvature=curvature, hold=hold,
                epsilon=epsilon, delta=delta, dry_run=dry_run,
            )
        )  # fmt: skip

    def answer(self, ask: Ask) -> Request:
        request = self.submit(ask)
        return request if ask.dry_run else self._receipt(request)

    def restore(self, request_id: str) -> Request:
        """Lift a suppression, or undo an erasure that is on hold."""
        return self._receipt(self.submit_sequel("restore", request_id))

    def commit(self, request_id: str) -> Request:
        """End an erasure's hold: delete the old state for good."""
        return self._receipt(self.submit_sequel("commit", request_id))

    @property
    def model_sha256(self) -> str | None:
        return self.status().model_sha256

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def submit(self, ask: Ask) -> Request:
        """Queue a request without waiting. It is on disk, and its target is barred, when this returns."""

    @abstractmethod
    def submit_sequel(self, action: Sequel, request_id: str) -> Request: ...

    @abstractmethod
    def wait(self, request_id: str) -> Request:
        """The request, once it is done, has failed, or waits for clients that are away."""

    def _receipt(self, request: Request) -> Request:
        receipt = request if request.finished else self.wait(request.id)
        if receipt.waits_for:
            raise FedUnlearnError(
                f"request {receipt.id} is waiting, and its target is barred: {receipt.waits_for} It is served when "
                "they return. To erase from the log alone all the same, ask with --replay 0."
            )
        if receipt.state == "failed":
            kind = Refused if receipt.details.get("void") else FedUnlearnError
            raise kind(f"request {receipt.id} failed: {receipt.error} It published no model, and can be made again.")
        return receipt


def _texts(names: Names) -> list[str] | None:
    if names is None:
        return None
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]
