"""Who and what is out of the federation, as the requests so far decide it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from fedunlearn.core import keyed_ids
from fedunlearn.core.omitted import Omitted, RowNames
from fedunlearn.errors import NotFound, suggest
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.request import ERASING, Guarantee, Request

ClientState = Literal["active", "excluded", "barred", "suppressed", "forgotten"]
WHEN_DONE: dict[Guarantee | None, ClientState] = {"none": "barred", "suppressed": "suppressed"}


@dataclass(frozen=True)
class Exclusions:
    manifest: Manifest
    requests: Sequence[Request]
    id_key: Callable[[], str] = str
    """A run that is not yet made has none."""

    def with_request(self, request: Request) -> Exclusions:
        """Give the exclusions that apply once a request has been accepted."""
        return replace(self, requests=[*self.requests, request])

    def names(self, rows: Iterable[str]) -> RowNames:
        rows = tuple(rows)
        return RowNames(rows=rows, key=self.id_key() if any(map(keyed_ids.HASH.fullmatch, rows)) else "")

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
    def so_far(self) -> Exclusions:
        """The exclusions without the waiting requests that may yet come to nothing: holds, and those that name rows.

        The work for a request before them goes by this, or it would make them final before their turn.
        """
        waiting = [r.id for r in self.in_force if r.state == "queued" and (r.hold or r.target.client_rows)]
        return replace(self, requests=[r for r in self.requests if r.id not in waiting]) if waiting else self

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
        """The names of the rows that each client is known to have and must not use, for those that have any."""
        return self._omitted(self.in_force)

    @cached_property
    def suppressed_rows(self) -> dict[str, frozenset[str]]:
        """The omitted rows that are only suppressed."""
        erasures = [request for request in self.in_force if request.guarantee != "suppressed"]
        erased, people = self._omitted(erasures), self._subjects(erasures)
        rest = {client: rows.difference(erased.get(client, ()), people) for client, rows in self.omitted_rows.items()}
        return {client: rows for client, rows in rest.items() if rows}

    @cached_property
    def omitted_subjects(self) -> list[str]:
        """The people that no client may use, whether or not it has rows about them yet."""
        return self._subjects(self.in_force)

    def omissions(self, clients: Iterable[str], again: int | None = None) -> dict[str, Omitted]:
        """Say what each client must leave out of new work, or of running round `again` again. Equal ones are shared."""
        rows, subjects = self.omitted_rows, self.omitted_subjects
        if again:
            rows, subjects = self._omitted(requests := self._in_force_again(again)), self._subjects(requests)
        classes = sorted((self.so_far if again else self).omitted_classes)

        def omitted(names: Iterable[str]) -> Omitted:
            return Omitted(**dict(self.names(sorted(names))), classes=classes)

        usual = omitted(subjects)
        return {client: omitted(rows[client].union(subjects)) if client in rows else usual for client in clients}

    def _in_force_again(self, number: int) -> list[Request]:
        """List the requests that apply when round `number` is run again. Rows suppressed since keep their place."""
        requests = self.so_far.in_force
        return [r for r in requests if r.guarantee != "suppressed" or (r.round is not None and r.round < number)]

    def _omitted(self, requests: Sequence[Request]) -> dict[str, frozenset[str]]:
        omitted = {client: set(ids) for client, ids in self.manifest.excluded_rows.items()}
        for request in (request for request in requests if request.target.client_rows):
            erases_people = request.target.subjects and request.guarantee != "suppressed"
            for client in request.target_rounds if erases_people else request.holders:
                omitted.setdefault(client, set()).update(request.target.client_rows)
        return {client: frozenset(names) for client, names in omitted.items()}

    def _subjects(self, requests: Sequence[Request]) -> list[str]:
        from_the_start = self.manifest.excluded_subjects
        hashes = keyed_ids.hashed(from_the_start, "subject", self.id_key()) if from_the_start else ()
        return sorted({*hashes, *(subject for request in requests for subject in request.target.subjects or ())})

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
