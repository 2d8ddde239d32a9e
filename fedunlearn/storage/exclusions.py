"""Who and what is out of the federation, as the requests so far decide it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fedunlearn.core.omitted import Omitted
from fedunlearn.errors import NotFound, suggest
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.request import ERASING, Guarantee, Request

ClientState = Literal["active", "excluded", "barred", "suppressed", "forgotten"]
WHEN_DONE: dict[Guarantee | None, ClientState] = {"none": "barred", "suppressed": "suppressed"}


@dataclass(frozen=True)
class Exclusions:
    manifest: Manifest
    requests: Sequence[Request]

    @cached_property
    def in_force(self) -> list[Request]:
        """The requests to forget that apply, from the moment of acceptance until they are restored.

        An erasure that failed is still owed, and keeps its target out, unless it named rows that do not exist.
        Its receipt then says that it is void, as does that of a suppression that failed. A hold that failed was only
        ever to be tried, and nothing is owed for it.
        """
        restored = {r.refers_to for r in self.requests if r.action == "restore" and r.state in ("running", "done")}
        return [
            request
            for request in self.requests
            if request.action == "forget" and request.id not in restored and request.outcome != "void"
            if not (request.hold and request.state == "failed")
        ]

    @cached_property
    def so_far(self) -> "Exclusions":
        """The exclusions without the waiting requests that may yet come to nothing: holds, and those that name rows.

        The work for a request before them goes by this, or it would make them final before their turn.
        """
        waiting = [r.id for r in self.in_force if r.state == "queued" and (r.hold or r.target.samples)]
        return Exclusions(self.manifest, [r for r in self.requests if r.id not in waiting]) if waiting else self

    def covering(self, request: Request) -> list[Request]:
        """Find the finished and final erasures that between them have erased all of its target, if they have."""
        done = [r for r in self.erasures if r.state == "done" and r.id != request.id and self.is_final(r)]
        done = [r for r in done if r.outcome != "covered"]  # those did nothing themselves
        strong = [r for r in done if r.guarantee == "exact"]
        for candidates in (strong, done):
            if not request.target.less(r.target for r in candidates):
                return [r for r in candidates if request.target.less([r.target]) != request.target.items]
        return []

    @cached_property
    def erasures(self) -> list[Request]:
        return [request for request in self.in_force if request.guarantee in ERASING]

    @cached_property
    def states(self) -> dict[str, ClientState]:
        """Each client's state. `excluded` is from the start, and `barred` lasts while a request is owed."""
        states: dict[str, ClientState] = dict.fromkeys(self.manifest.clients, "active")
        for request in self.in_force:
            outcome = WHEN_DONE.get(request.guarantee, "forgotten")
            for client in request.target.whole_clients:
                if states[client] != "forgotten":
                    states[client] = outcome if request.state == "done" else "barred"
        return states | dict.fromkeys(self.manifest.config.settings.exclude, "excluded")

    @cached_property
    def omitted_rows(self) -> dict[str, frozenset[str]]:
        """The record ids that each client must not use, for those that have any."""
        return self._omitted(self.in_force)

    @cached_property
    def suppressed_rows(self) -> dict[str, frozenset[str]]:
        """The omitted rows that are only suppressed."""
        erased = self._omitted([request for request in self.in_force if request.guarantee != "suppressed"])
        rest = {client: rows.difference(erased.get(client, ())) for client, rows in self.omitted_rows.items()}
        return {client: rows for client, rows in rest.items() if rows}

    def omitted_again(self, number: int) -> dict[str, frozenset[str]]:
        """Find the rows omitted when round `number` is run again. Those suppressed since keep their place in it."""
        requests = self.so_far.in_force
        since = [r for r in requests if r.guarantee == "suppressed" and (r.round is None or r.round >= number)]
        return self._omitted([request for request in requests if request not in since])

    def omissions(self, clients: Iterable[str], again: int | None = None) -> dict[str, Omitted]:
        """Say what each client must leave out of new work, or of running round `again` again. Equal ones are shared."""
        rows = self.omitted_again(again) if again else self.omitted_rows
        usual = Omitted(classes=sorted((self.so_far if again else self).omitted_classes))
        return {c: Omitted(rows=sorted(rows[c]), classes=usual.classes) if c in rows else usual for c in clients}

    def _omitted(self, requests: Sequence[Request]) -> dict[str, frozenset[str]]:
        omitted = {client: frozenset(ids) for client, ids in self.manifest.excluded_rows.items()}
        for target in (request.target for request in requests):
            for client in target.clients if target.clients and target.samples else ():
                omitted[client] = omitted.get(client, frozenset()).union(target.samples or ())
        return omitted

    @cached_property
    def omitted_classes(self) -> frozenset[int]:
        """Erased classes, as positions in the class list. One that is only suppressed is still trained on."""
        erased = [r.target.label for r in self.in_force if r.target.label and r.guarantee != "suppressed"]
        return frozenset(self.manifest.config.data.positions([*self.manifest.config.settings.exclude_classes, *erased]))

    @cached_property
    def omitted_transfer_rows(self) -> frozenset[str]:
        named = (request.target.transfer_rows or () for request in self.in_force)
        return frozenset(self.manifest.excluded_transfer_rows).union(*named)

    @cached_property
    def hidden_classes(self) -> frozenset[int]:
        """The classes that are erased or suppressed, as positions in the class list."""
        labels = (request.target.label for request in self.in_force if request.target.label)
        return self.omitted_classes.union(self.manifest.config.data.positions(labels))

    @cached_property
    def held(self) -> Request | None:
        """The erasure whose old state is on hold. There is at most one."""
        return next((r for r in self.in_force if r.hold and not self.related_to(r)), None)

    def is_final(self, request: Request) -> bool:
        """Say whether nothing can undo a request: it is not on hold, or its commit has been asked for."""
        related = self.related_to(request)
        return related.action == "commit" if related else not request.reversible

    def related_to(self, earlier: Request) -> Request | None:
        """Find a request's restore or commit, if one has been asked for and has not failed."""
        return self._related.get(earlier.id)

    def require(self, client: str) -> None:
        if client not in self.states:
            hint = suggest(client, self.states)
            raise NotFound(f'no client "{client}" in this run.{hint} `fedunlearn status` lists all {len(self.states)}.')

    @cached_property
    def _related(self) -> dict[str | None, Request]:
        return {r.refers_to: r for r in self.requests if r.action in ("restore", "commit") and r.state != "failed"}

    @cached_property
    def eligible(self) -> frozenset[str]:
        """The clients that may be asked for work."""
        active = frozenset(client for client, state in self.states.items() if state == "active")
        return active.difference(self.manifest.empty)

    @cached_property
    def retained(self) -> frozenset[str]:
        """The clients that may be asked to run a logged round again.

        That includes suppressed ones: were they left out, erasing someone else would make their suppression permanent.
        """
        gone = {c for r in self.so_far.in_force if r.guarantee != "suppressed" for c in r.target.whole_clients}
        included = frozenset(client for client, state in self.states.items() if state != "excluded")
        return included.difference(gone, self.manifest.empty)

    @cached_property
    def unchecked(self) -> list[Request]:
        """The erasures made with no client online, whose check by clients is still owed."""
        followed = {request.refers_to for request in self.requests if request.action == "follow-up"}
        return [r for r in self.in_force if r.state == "done" and r.outcome == "unchecked" and r.id not in followed]
