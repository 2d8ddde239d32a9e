"""Takes a request through its stages: admitted, computed, applied, and then committed or rolled back."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedunlearn.errors import Refused
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Batch
from fedunlearn.online.correction import Correction, compute, with_noise
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.log import GRACE, Snapshot, StepLog
from fedunlearn.online.removal import Removal, check_in_window, locate
from fedunlearn.online.requests import DeleteQueue, DeleteRequest, QueuedRequest, warn
from fedunlearn.online.settings import CorrectionSettings


@dataclass(frozen=True)
class Admitted:
    own: list[QueuedRequest]
    """This rank's share of `requests`."""
    requests: list[DeleteRequest]
    due: bool


@dataclass(frozen=True)
class Uncommitted:
    """A correction that is on the model but not yet in the log, and the state that it replaced."""

    correction: Correction
    before: Snapshot


class Eraser:
    """Serves delete requests from the log. Only `screen` and the queue may be used outside the training thread."""

    def __init__(self, derivatives: Derivatives, log: StepLog, settings: CorrectionSettings, *, check: bool) -> None:
        self._training, self._derivatives = derivatives.training, derivatives
        self.settings, self._check = settings, check
        self.lock = threading.RLock()
        self.queue = DeleteQueue()
        self.uncommitted: Uncommitted | None = None
        self._revision = 0
        self.restore(log, [])

    def restore(self, log: StepLog, audits: list[Audit]) -> None:
        batches = frozenset(batch for audit in audits for batch in audit.batches)
        samples = frozenset(sample for audit in audits for sample in audit.samples)
        with self.lock:
            self.log, self.audits, self.deleted_batches, self.deleted_samples = log, audits, batches, samples
        self._revision += 1
        for queued in self.queue.waiting():  # its deadline was worked out from the other log
            queued.due = 0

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
            for queued in admitted.own:
                queued.finish(error)
            warn(error)
            if not isinstance(error, Refused):
                raise
            return False
        self.commit()
        return True

    def screen(self, request: DeleteRequest, pending: Sequence[Batch]) -> None:
        """Refuse at once what is sure to be refused. One rank alone cannot know that."""
        if self._training.ranks.size == 1:
            check_in_window(self._ids([request]), self.log, pending, self._training.ranks)

    def admit(self, refuse: Callable[[Refused], None]) -> Admitted:
        """Agree among the ranks on the requests that can be served. One bad request holds up no other."""
        ranks, mine = self._training.ranks, self.queue.waiting()
        own, requests, due, errors = [], [], False, []
        for rank, theirs in enumerate(ranks.gather([queued.request for queued in mine])):
            for i, request in enumerate(theirs):
                queued = mine[i] if rank == ranks.rank else QueuedRequest(request)
                try:
                    steps = self._plan([request]).steps
                except Refused as error:
                    queued.finish(error)
                    errors.append(error)
                    continue
                if not steps:
                    queued.finish(self._audit_that_served(request))
                    continue
                queued.due = 0 if request.when == "now" else steps[0] + self.log.window
                due |= queued.due <= self.log.step
                requests.append(request)
                if rank == ranks.rank:
                    own.append(queued)
        for refusal in errors:
            refuse(refusal)
        return Admitted(own, requests, due)

    def compute(self, admitted: Admitted, settings: CorrectionSettings) -> Correction:
        removal = self._plan(admitted.requests)
        correction = compute(self._derivatives, self.log, removal, settings, self.audits, check=self._check)
        correction = with_noise(correction, self._training, admitted.requests, self.audits)
        return replace(correction, revision=self._revision, queued=admitted.own)

    def apply(self, correction: Correction) -> None:
        if (correction.revision, correction.log.step) != (self._revision, self.log.step):
            raise Refused("The model has changed since this correction was computed. Compute it again.")
        before = self._training.read()
        try:
            self._training.write(correction.state)
        except BaseException:  # a half-written model would match neither log
            self._training.write(before)
            raise
        self.uncommitted = Uncommitted(correction, before)

    def commit(self) -> Audit:
        correction = self.require_uncommitted().correction
        self.restore(correction.log, [*self.audits, correction.audit])
        self.uncommitted = None
        for queued in correction.queued:
            queued.finish(correction.audit)
        return correction.audit

    def rollback(self) -> None:
        self._training.write(self.require_uncommitted().before)
        self.uncommitted = None

    def require_uncommitted(self) -> Uncommitted:
        if self.uncommitted is None:
            raise Refused(
                "No correction is waiting to be committed. `apply_correction` starts one, and `commit()` or "
                "the next `register_step` makes it final."
            )
        return self.uncommitted

    def _ids(self, requests: Sequence[DeleteRequest]) -> Removal:
        """Collect the requests' ids, less those that are gone already."""
        return Removal(
            {batch for request in requests for batch in request.batches} - self.deleted_batches,
            {sample for request in requests for sample in request.samples} - self.deleted_samples,
            {sample for request in requests if request.whole_batches for sample in request.samples},
        )

    def _plan(self, requests: Sequence[DeleteRequest]) -> Removal:
        removal, ranks = self._ids(requests), self._training.ranks
        check_in_window(removal, self.log, (), ranks, GRACE)
        return locate(removal, self.log, ranks)

    def _audit_that_served(self, request: DeleteRequest) -> Audit:
        return next(
            audit
            for audit in reversed(self.audits)
            if set(audit.batches) & set(request.batches) or set(audit.samples) & set(request.samples)
        )
