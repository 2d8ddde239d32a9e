"""The life of a request: admitted, computed, applied, and then committed or rolled back."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedunlearn.errors import Refused
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Batch
from fedunlearn.online.correction import Correction, compute, with_noise
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.log import GRACE, Snapshot, StepLog
from fedunlearn.online.removal import Deleted, Removal, check_reach, locate, removal_of
from fedunlearn.online.requests import DeleteQueue, DeleteRequest, Ticket, settle, warn
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.training import Training


@dataclass(frozen=True)
class Admitted:
    tickets: list[Ticket]
    """This rank's share of `requests`."""
    requests: list[DeleteRequest]
    due: bool


@dataclass(frozen=True)
class Uncommitted:
    """A correction that is on the model but not yet in the log, and the state that it replaced."""

    correction: Correction
    before: Snapshot


class Eraser:
    """Only `screen` and the queue may be used outside the training thread."""

    def __init__(
        self, training: Training, derivatives: Derivatives, log: StepLog, settings: CorrectionSettings, *, check: bool
    ) -> None:
        self._training, self._derivatives, self.settings, self._check = training, derivatives, settings, check
        self.lock = threading.RLock()
        self.queue = DeleteQueue()
        self.trial: Uncommitted | None = None
        self._revision = 0
        self.restore(log, [])

    def restore(self, log: StepLog, audits: list[Audit]) -> None:
        batches = frozenset(batch for audit in audits for batch in audit.batches)
        samples = frozenset(sample for audit in audits for sample in audit.samples)
        with self.lock:
            self.log, self.audits, self.deleted = log, audits, Deleted(batches, samples)
        self._revision += 1
        for ticket in self.queue.waiting():  # its deadline was worked out from the other log
            ticket.due = 0

    def skip(self, batches: Sequence[Batch]) -> None:
        with self.lock:
            self.log.skipped = tuple(batches)
        self._revision += 1

    def serve(self, *, everything: bool = False) -> bool:
        """Serve what is due, and say whether anything was. A refusal must neither end the run nor pass unseen."""
        admitted = self.admit(warn)
        if not (admitted.requests if everything else admitted.due):
            return False
        try:
            self.apply(self.compute(admitted, self.settings))
        except Exception as error:
            for ticket in admitted.tickets:
                settle(ticket, error)
            warn(error)
            if not isinstance(error, Refused):
                raise
            return False
        self.commit()
        return True

    def screen(self, request: DeleteRequest, pending: Sequence[Batch]) -> None:
        """Refuse at once what is sure to be refused. One rank alone cannot know that."""
        if self._training.ranks.size == 1:
            check_reach(removal_of([request], self.deleted), self.log, pending, self._training.ranks)

    def admit(self, refuse: Callable[[Refused], None]) -> Admitted:
        """Agree among the ranks on the requests that can be served. One bad request holds up no other."""
        ranks, mine = self._training.ranks, self.queue.waiting()
        tickets, requests, due, errors = [], [], False, []
        for rank, theirs in enumerate(ranks.gather([ticket.request for ticket in mine])):
            for i, request in enumerate(theirs):
                ticket = mine[i] if rank == ranks.rank else Ticket(request)
                try:
                    steps = self._plan([request]).steps
                except Refused as error:
                    settle(ticket, error)
                    errors.append(error)
                    continue
                if not steps:
                    settle(ticket, self._audit_that_served(request))
                    continue
                ticket.due = 0 if request.when == "now" else steps[0] + self.log.window
                due |= ticket.due <= self.log.step
                requests.append(request)
                tickets += [ticket] * (rank == ranks.rank)
        for refusal in errors:
            refuse(refusal)
        return Admitted(tickets, requests, due)

    def compute(self, admitted: Admitted, settings: CorrectionSettings) -> Correction:
        removal = self._plan(admitted.requests)
        correction = compute(
            self._training, self._derivatives, self.log, removal, settings, self.audits, check=self._check
        )
        correction = with_noise(correction, self._training, admitted.requests, self.audits)
        return replace(correction, revision=self._revision, tickets=admitted.tickets)

    def apply(self, correction: Correction) -> None:
        if (correction.revision, correction.log.step) != (self._revision, self.log.step):
            raise Refused("The model has changed since this correction was computed. Compute it again.")
        before = self._training.read()
        try:
            self._training.write(correction.state)
        except BaseException:  # a half-written model would match neither log
            self._training.write(before)
            raise
        self.trial = Uncommitted(correction, before)

    def commit(self) -> Audit:
        correction = self.open_trial().correction
        self.restore(correction.log, [*self.audits, correction.audit])
        self.trial = None
        for ticket in correction.tickets:
            settle(ticket, correction.audit)
        return correction.audit

    def rollback(self) -> None:
        self._training.write(self.open_trial().before)
        self.trial = None

    def open_trial(self) -> Uncommitted:
        if self.trial is None:
            raise Refused(
                "No correction is waiting to be committed. `apply_correction` starts one, and `commit()` or "
                "the next `register_step` makes it final."
            )
        return self.trial

    def _plan(self, requests: Sequence[DeleteRequest]) -> Removal:
        removal, ranks = removal_of(requests, self.deleted), self._training.ranks
        check_reach(removal, self.log, (), ranks, GRACE)
        return locate(removal, self.log, ranks)

    def _audit_that_served(self, request: DeleteRequest) -> Audit:
        return next(
            audit
            for audit in reversed(self.audits)
            if set(audit.batches) & set(request.batches) or set(audit.samples) & set(request.samples)
        )
