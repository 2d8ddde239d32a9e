"""Who and what is out of the federation, as the requests so far decide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedunlearn.ledger.manifest import Manifest
from fedunlearn.ledger.request import Request
from fedunlearn.settings.definition import comma_list


@dataclass(frozen=True)
class Standing:
    manifest: Manifest
    requests: Sequence[Request]

    @cached_property
    def in_force(self) -> list[Request]:
        """Requests to forget, from the moment of acceptance. An erasure that failed still bars its target."""
        return [request for request in self.requests if request.action == "forget"]

    @cached_property
    def states(self) -> dict[str, str]:
        """`active`, `excluded` from the start, `barred` with its erasure still owed, or `forgotten`."""
        states = dict.fromkeys(self.manifest.clients, "active")
        for request in self.in_force:
            for client in request.target.whole_clients:
                if states[client] != "forgotten":
                    states[client] = "forgotten" if request.state == "done" else "barred"
        return states | dict.fromkeys(comma_list(self.manifest.brief.settings.exclude), "excluded")

    @cached_property
    def eligible(self) -> frozenset[str]:
        """The clients that may be asked for work."""
        active = frozenset(client for client, state in self.states.items() if state == "active")
        return active.difference(self.manifest.empty)

    @cached_property
    def unchecked(self) -> list[Request]:
        """Erasures made with no client online, whose replay and check are still owed."""
        owed: list[Request] = []
        for request in self.requests:
            if request.state == "done" and request.details.get("follow_up") == "owed":
                owed.append(request)
            elif request.action == "follow-up":
                owed = [earlier for earlier in owed if earlier.id != request.refers_to]
        return owed
