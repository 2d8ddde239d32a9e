"""Delete requests, and the queue that carries them from any thread to the training thread."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, get_args

from fedunlearn.errors import Refused
from fedunlearn.lmcleaner.steps.audit import Audit
from fedunlearn.lmcleaner.steps.batches import Id
from fedunlearn.lmcleaner.steps.settings import check_choice
from fedunlearn.privacy import check_budget

When = Literal["now", "later"]


@dataclass(frozen=True)
class Request:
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
class Ticket:
    request: Request
    future: Future[Audit] = field(default_factory=Future)
    due: int = 0
    """The step count at which the training thread must next look at it."""


class RequestQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets: list[Ticket] = []

    def put(self, request: Request) -> Future[Audit]:
        ticket = Ticket(request)
        with self._lock:
            self._tickets.append(ticket)
        return ticket.future

    def waiting(self) -> list[Ticket]:
        """In order of arrival. They stay here until they are settled or cancelled."""
        with self._lock:
            self._tickets = [ticket for ticket in self._tickets if not ticket.future.done()]
            return list(self._tickets)

    def is_due(self, step: int) -> bool:
        return bool(self._tickets) and any(ticket.due <= step for ticket in self.waiting())


def settle(ticket: Ticket, outcome: Audit | BaseException) -> None:
    with suppress(InvalidStateError):  # cancelled from another thread while it was being served
        if isinstance(outcome, Audit):
            ticket.future.set_result(outcome)
        else:
            ticket.future.set_exception(outcome)
