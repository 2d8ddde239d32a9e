"""Accepting or refusing requests. Any process may: it needs the ledger, not the lock."""

from collections.abc import Callable
from dataclasses import dataclass

from fedunlearn.errors import Refused
from fedunlearn.methods.table import STRATEGIES
from fedunlearn.service.federation import RelatedAction
from fedunlearn.storage import naming
from fedunlearn.storage.app import App
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.history import Whereabouts
from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies import repeats, tracing
from fedunlearn.strategies.unlearners.choice import choose, unlearner
from fedunlearn.system.console import event, logger


@dataclass(frozen=True)
class Admission:
    folder: RunFolder
    preflight: Callable[[Request], None] = lambda request: None
    """Refuses what only the host can foresee, such as a simulated client that cannot work."""
    find_rows: tracing.FindRows = lambda request: None

    def submit(self, wanted: ForgetRequest, asked_by: str) -> Request:
        """Put a request on disk, which bars its target; or return the one in force that already answers it."""
        self._check_kind(wanted)
        with naming.stored(self.folder, wanted.target) as target:
            request = self._submit(wanted, target, asked_by)
        return request or self.submit(wanted, asked_by)

    def locate(self, wanted: Target) -> Whereabouts:
        with naming.stored(self.folder, wanted) as target:
            return tracing.trace(self.folder, target, self.find_rows)

    def _submit(self, wanted: ForgetRequest, target: Target, asked_by: str) -> Request | None:
        """Give None where another process has meanwhile given an older run its id key."""
        folder, hashes = self.folder, bool(target.client_rows or target.transfer_rows)
        asked = wanted.request(target, asked_by).but(run=folder.config.run, by_default=wanted.method is None)
        key = hashes and folder.id_key()
        with folder.database.transaction(write=False):
            answered = self._answered(asked)
        if target.client_rows and not answered:
            asked = asked.but(found=self.find_rows(asked))  # outside any transaction, as it may read data
        with folder.database.transaction(write=False):
            request = self._consider(asked)
        if request.id != asked.id:
            return request
        self.preflight(request)
        if wanted.dry_run:
            with folder.database.transaction(write=False):
                method = unlearner(folder, request.method)
                plan = {} if request.outcome == "covered" else {"details": method.plan(folder, request)}
            return request.but(state="dry-run", **plan)
        with folder.database.transaction():
            request = self._consider(asked)
            if request.id == asked.id and hashes:
                folder.id_key.save()
                if folder.id_key() != key:
                    return None
            return self._queue(request) if request.id == asked.id else request

    def submit_related(self, action: RelatedAction, request_id: str, asked_by: str) -> Request:
        """Queue the restore or the commit of an earlier request; or return the one that is already there."""
        with self.folder.database.transaction():
            earlier, exclusions = self.folder.requests.get(request_id), self.folder.exclusions()
            if (related := exclusions.related_to(earlier)) and related.action == action:
                return related
            if related:
                ending = "committed, and its old state is gone" if related.action == "commit" else "restored"
                raise Refused(f"request {request_id} has been {ending}.")
            if earlier.action != "forget" or earlier.state == "failed":
                raise Refused(f"request {request_id} forgot nothing, so there is nothing to {action}.")
            if not earlier.hold and action == "commit":
                raise Refused(f"request {request_id} is not on hold, so there is nothing to commit.")
            if not earlier.hold and earlier.guarantee != "suppressed":
                raise Refused(f"request {request_id} is an erasure, and was not put on hold. It cannot be undone.")
            return self._queue(earlier.related(action, asked_by))

    def _answered(self, asked: Request) -> Request | None:
        """Check a request's target, and give the earlier request, or the covered one, where nothing is left to do."""
        exclusions, target = self.folder.exclusions(), asked.target
        self._check_target(exclusions, target)
        # With no method named, any erasure will do, even one that the default could no longer make.
        promise = "approximate" if asked.by_default else unlearner(self.folder, asked.method).promise
        if earlier := repeats.repeated(exclusions, asked.but(guarantee=promise)):
            return earlier
        if asked.hold and (erased := exclusions.covering(asked)):
            raise Refused(f"request {erased[0].id} has erased {target} for good, so there is nothing to put on hold.")
        if covering := repeats.covering(exclusions, asked.but(guarantee=promise)):
            found = {"method": covering[0].method, "guarantee": covering[0].guarantee, "outcome": "covered"}
            return asked.but(**found, details={"covered_by": [earlier.id for earlier in covering]})
        leaving = {c for r in exclusions.erasures if not (r.finished or r.hold) for c in r.target.whole_clients}
        for client in target.clients or () if target.samples else ():
            if client not in exclusions.eligible | leaving:
                state = exclusions.states[client]
                raise Refused(f'client "{client}" is {state}, so it cannot be asked about its rows.')
        return None

    def _consider(self, asked: Request) -> Request:
        if answered := self._answered(asked):
            return answered
        exclusions, request = self.folder.exclusions(), choose(self.folder, asked)
        if earlier := repeats.repeated(exclusions, request):
            return earlier
        return _admit_during_hold(exclusions.held, request) if exclusions.held else request

    def _queue(self, request: Request) -> Request:
        held = self.folder.exclusions().held
        if held and _ends_hold(request):
            self.folder.requests.save(held.related("commit", request.asked_by))
        extra = event("accepted", request=request.id, action=request.action, by=request.asked_by)
        logger.debug("Accepted request %s.", request.id, extra=extra)
        return self.folder.requests.save(request)

    def _check_kind(self, target: Target) -> None:
        if self.folder.manifest.wrapped and not target.whole_clients:
            app = App.of(self.folder)
            if not (app and target.samples and set(target.clients or ()) <= set(app.leave_out_rows)):
                raise Refused(
                    "a wrapped app can forget whole clients, and rows of a client that has trained with "
                    "`fedunlearn.kept_rows`."
                )
        if target.transfer_rows and self.folder.settings.averages:
            raise Refused(f"cannot forget {target}: only a {' or '.join(STRATEGIES)} run has transfer rows.")

    def _check_target(self, exclusions: Exclusions, target: Target) -> None:
        for client in target.clients or ():
            exclusions.require(client)
        if exclusions.eligible <= set(target.whole_clients):
            raise Refused(
                f"without {target} no client with data would be left, and so no model. "
                "To forget the last client, delete the run folder."
            )
        if target.label is not None:
            schema = self.folder.config.data
            if len(schema.classes) - len(exclusions.hidden_classes | {schema.class_index(target.label)}) < 1:
                raise Refused(f"without {target} no class would be left.")


def _ends_hold(request: Request) -> bool:
    """Say whether a request commits the hold, whose old state would otherwise keep what this request erases."""
    return request.action == "forget" and not request.reversible and request.outcome != "covered"


def _admit_during_hold(held: Request, request: Request) -> Request:
    """Admit a request while another is on hold. One that can be undone never makes the other final."""
    if _ends_hold(request):
        return request.but(qualifications=(f"This commits request {held.id}, which was on hold, for good.",))
    if request.hold or request.target.less([held.target]) != request.target.items:
        raise Refused(f"request {held.id}, for {held.target}, is on hold. Commit or restore it first.")
    return request
