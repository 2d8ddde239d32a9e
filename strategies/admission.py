"""Accepting or refusing requests. Any process may: it needs the ledger, not the lock."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from fedunlearn.errors import Refused
from fedunlearn.federation import Sequel
from fedunlearn.ledger.ask import Ask
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Guarantee, Request, Target
from fedunlearn.ledger.standing import Standing
from strategies.unlearners.choice import choose, unlearner

logger = logging.getLogger("fedunlearn")

STRENGTH = get_args(Guarantee).index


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
                plan = unlearner(self.folder, request.method).plan(self.folder, request)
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
        standing = self.folder.standing()
        self._check_target(standing, asked.target)
        # With no method named, any erasure will do, even one that the default could no longer make.
        if asked.by_default and (earlier := _answered(standing, asked.but(guarantee="approximate"))):
            return earlier
        request = choose(self.folder, asked)
        if earlier := _answered(standing, request):
            return earlier
        for client in asked.target.clients or () if asked.target.samples else ():
            if client not in standing.eligible:
                raise Refused(f'client "{client}" is {standing.states[client]}, so it cannot be asked about its rows.')
        return request

    def _queue(self, request: Request) -> Request:
        """Old state that is on hold would keep what the next request removes, so that request ends the hold."""
        held = self.folder.standing().held
        if held and request.refers_to != held.id:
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


def _answered(standing: Standing, request: Request) -> Request | None:
    """The request in force that completed this target, with a guarantee at least as strong."""
    missing = request.target.items
    for earlier in standing.in_force:
        if earlier.state == "failed" or STRENGTH(earlier.guarantee) < STRENGTH(request.guarantee):
            continue
        if request.guarantee == "none" and earlier.guarantee == "none" and earlier.method != request.method:
            continue
        if (sequel := standing.sequel_of(earlier)) and sequel.action == "restore":
            continue  # about to be lifted
        if earlier is standing.held and not request.hold:
            continue  # this one asks for the disk to be erased too
        if request.asked_by.startswith("client:") and earlier.target.clients != request.target.clients:
            continue  # a client may not read a receipt that names others
        whole = earlier.target.whole_clients
        missing = frozenset(i for i in missing - earlier.target.items if not (i[0] == "row" and i[1] in whole))
        if not missing:
            return earlier
    return None
