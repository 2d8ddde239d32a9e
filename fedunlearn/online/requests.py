"""Delete requests, and the queue that carries them from any thread to the training thread."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, get_args

from fedunlearn.errors import Refused
from fedunlearn.methods.privacy import check_budget
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Id
from fedunlearn.online.settings import check_choice

When = Literal["now", "later"]


@dataclass(frozen=True)
class DeleteRequest:
    batches: tuple[Id, ...]
    samples: tuple[Id, ...]
    whole_batches: bool
    when: When
    epsilon: float | None
    delta: float

    def __post_init__(self) -> None:
        if not self.batches and not self.samples:
            raise Refused("The request names nothing to delete. Give `batches`, `samples` or both.")
        check_choice("policy", self.when, get_args(When))
        if self.epsilon is not None:
            check_budget(self.epsilon, self.delta)


@dataclass(eq=False)
class QueuedRequest:
    request: DeleteRequest
    future: Future[Audit] = field(default_factory=Future)
    due: int = 0
    """The step count at which the training thread must next look at it."""

    def finish(self, outcome: Audit | BaseException) -> None:
        with suppress(InvalidStateError):  # cancelled from another thread while it was being served
            if isinstance(outcome, Audit):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


class DeleteQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queued: list[QueuedRequest] = []
        self.closed = False

    def put(self, request: DeleteRequest) -> Future[Audit]:
        queued = QueuedRequest(request)
        with self._lock:
            if self.closed:
                raise Refused("This LMCleaner was closed, so it would never serve the request. Ask before `close()`.")
            self._queued.append(queued)
        return queued.future

    def waiting(self) -> list[QueuedRequest]:
        """List the requests in order of arrival. They stay here until they are finished or cancelled."""
        with self._lock:
            self._queued = [queued for queued in self._queued if not queued.future.done()]
            return list(self._queued)

    def close(self) -> None:
        with self._lock:
            self.closed = True

    def abandon(self, reason: str, report: Callable[[Refused], None]) -> None:
        """End every future that still waits, and report it, since nobody may be looking at them."""
        self.close()
        if waiting := self.waiting():
            error = Refused(
                f"{reason}, so the model still holds the data of {[queued.request for queued in waiting]!s:.400}. "
                "Load the last checkpoint into a new LMCleaner, and request the deletion again."
            )
            for queued in waiting:
                queued.finish(error)
            report(error)

    def is_due(self, step: int) -> bool:
        return bool(self._queued) and any(queued.due <= step for queued in self.waiting())


def warn(error: Exception) -> None:
    outcome = "was refused" if isinstance(error, Refused) else f"failed with a {type(error).__name__}"
    warnings.warn(f"A delete request {outcome}. {error}", RuntimeWarning, stacklevel=2)
