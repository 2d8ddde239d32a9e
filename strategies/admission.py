"""Accepting or refusing requests. Any process may: it needs the ledger, not the lock."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fedunlearn.errors import Refused
from fedunlearn.federation import Sequel
from fedunlearn.ledger.ask import Ask
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request, Target
from fedunlearn.ledger.standing import Standing
from strategies import repeats
from strategies.unlearners.choice import choose, unlearner

logger = logging.getLogger("fedunlearn")


@dataclass(frozen=True)
class Admission:
    folder: RunFolder
    preflight: Callable[[Request], None] = lambda request: None
    """Refuses what only the host can foresee, such as rows that a simulated client does not have."""

    def submit(self, ask: Ask, asked_by: str) -> Request:
        """Put a request on disk, which bars its target; or return the one in force that already answers it."""
        asked = ask.request(asked_by).but(run=self.folder.brief.run, by_default=ask.method is None)
        with self.folder.database.transaction(write=False):
            request = self._consider(asked)
        if request.id != asked.id:
            return request
        self.preflight(request)  # outside the transaction, as it may read data
        if ask.dry_run:
            with self.folder.database.transaction(write=False):
                plan = request.details or unlearner(self.folder, request.method).plan(self.folder, request)
            return request.but(state="dry-run", details=plan)
        with self.folder.database.transaction():
            request = self._consider(asked)
            return self._queue(request) if request.id == asked.id else request

    def submit_sequel(self, action: Sequel, request_id: str, asked_by: str) -> Request:
        """Queue the restore or the commit of an earlier request; or return the one that is already there."""
        with self.folder.database.transaction():
            earlier, standing = self.folder.requests.get(request_id), self.folder.standing()
            if (sequel := standing.sequel_of(earlier)) and sequel.action == action:
                return sequel
            if sequel:
                ending = "committed, and its old state is gone" if sequel.action == "commit" else "restored"
                raise Refused(f"request {request_id} has been {ending}.")
            if earlier.action != "forget" or earlier.state == "failed":
                raise Refused(f"request {request_id} forgot nothing, so there is nothing to {action}.")
            if not earlier.hold and action == "commit":
                raise Refused(f"request {request_id} is not on hold, so there is nothing to commit.")
            if not earlier.hold and earlier.guarantee != "suppressed":
                raise Refused(f"request {request_id} is an erasure, and was not put on hold. It cannot be undone.")
            return self._queue(earlier.sequel(action, asked_by))

    def _consider(self, asked: Request) -> Request:
        standing, target = self.folder.standing(), asked.target
        self._check_target(standing, target)
        # With no method named, any erasure will do, even one that the default could no longer make.
        promise = "approximate" if asked.by_default else unlearner(self.folder, asked.method).promise
        if earlier := repeats.repeated(standing, asked.but(guarantee=promise)):
            return earlier
        if asked.hold and (erased := standing.covering(asked)):
            raise Refused(f"request {erased[0].id} has erased {target} for good, so there is nothing to put on hold.")
        if covering := repeats.covering(standing, asked.but(guarantee=promise)):
            details = {"covered_by": [earlier.id for earlier in covering]}
            return asked.but(method=covering[0].method, guarantee=covering[0].guarantee, details=details)
        request = choose(self.folder, asked)
        if earlier := repeats.repeated(standing, request):
            return earlier
        leaving = {c for r in standing.erasures if not (r.finished or r.hold) for c in r.target.whole_clients}
        for client in target.clients or () if target.samples else ():
            if client not in standing.eligible | leaving:
                raise Refused(f'client "{client}" is {standing.states[client]}, so it cannot be asked about its rows.')
        return _beside(standing.held, request) if standing.held else request

    def _queue(self, request: Request) -> Request:
        held = self.folder.standing().held
        if held and _ends_hold(request):
            self.folder.requests.save(held.sequel("commit", request.asked_by))
        fields = {"event": "accepted", "request": request.id, "action": request.action, "by": request.asked_by}
        logger.debug("Accepted request %s.", request.id, extra={"fields": fields})
        return self.folder.requests.save(request)

    def _check_target(self, standing: Standing, target: Target) -> None:
        if self.folder.manifest.wrapped and not target.whole_clients:
            raise Refused("a wrapped app can forget whole clients only: its ClientApp cannot leave rows out.")
        for client in target.clients or ():
            standing.require(client)
        if standing.eligible <= set(target.whole_clients):
            raise Refused(
                f"without {target} no client with data would be left, and so no model. "
                "To forget the last client, delete the run folder."
            )
        if target.label is not None:
            schema = self.folder.brief.data
            if len(schema.classes) - len(standing.hidden_classes | {schema.class_index(target.label)}) < 1:
                raise Refused(f"without {target} no class would be left.")


def _ends_hold(request: Request) -> bool:
    """Old state that is on hold would keep what a later erasure removes."""
    return request.action == "forget" and not request.reversible and "covered_by" not in request.details


def _beside(held: Request, request: Request) -> Request:
    """A request that comes while another is on hold. One that can be undone never makes the other final."""
    if _ends_hold(request):
        return request.but(qualifications=(f"This commits request {held.id}, which was on hold, for good.",))
    if request.hold or request.target.less([held.target]) != request.target.items:
        raise Refused(f"request {held.id}, for {held.target}, is on hold. Commit or restore it first.")
    return request
