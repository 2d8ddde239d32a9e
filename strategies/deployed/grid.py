"""The grid of a deployment: real sites, which come and go."""

import logging
import time
from collections.abc import Iterator, Sequence

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedunlearn.federation import POLL_SECONDS
from fedunlearn.ledger.folder import RunFolder
from strategies.deployed.switchboard import Switchboard
from strategies.grid import ClientGrid

logger = logging.getLogger("fedunlearn")

GRACE_SECONDS = 30.0
"""Sites tend to return together. So after a start, and after the first one's return, the rest get this long."""


class SiteGrid(ClientGrid):
    def __init__(self, folder: RunFolder, sites: Switchboard) -> None:
        super().__init__()
        self._folder, self._sites = folder, sites
        self._grace_ends, self._deserted = time.monotonic() + GRACE_SECONDS, False
        self._retained: tuple[float, frozenset[str]] = 0.0, frozenset()
        self._awaited: set[str] = set()

    def online(self) -> set[str]:
        """A site that is to be erased is as good as offline, and so gets no messages."""
        while True:
            standing = self._folder.standing()
            online = self._sites.online() & standing.retained
            if online and self._deserted:
                self._grace_ends, self._deserted = time.monotonic() + GRACE_SECONDS, False
            if online >= standing.eligible:
                self._grace_ends = 0.0
            if time.monotonic() >= self._grace_ends:
                self._deserted = not online
                return online
            time.sleep(POLL_SECONDS)

    def ready(self) -> bool:
        online, eligible = self.online(), self._folder.standing().eligible
        begun = bool(self._folder.database.fact("served").get("rounds"))
        ready = len(online & eligible) >= self._sites.config.quorum(len(eligible), begun)
        if (awaited := set() if ready else set(eligible - online)) != self._awaited:
            self._awaited = awaited
            if awaited:
                say_awaited(awaited)
        return ready

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterator[Message]:
        timeout, model_bytes = timeout or self._folder.settings.timeout, 4 * self._folder.brief.layout.size
        self._retained = 0.0, frozenset()
        while messages:  # a site takes one message at a time
            turn = dict(reversed(messages))
            messages = [(client, message) for client, message in messages if turn[client] is not message]
            turn = {client: message for client, message in turn.items() if self._wanted(client)}
            for client, outcome in self._sites.exchange(turn, timeout, model_bytes, self._wanted).items():
                body = Error(ErrorCode.UNKNOWN, outcome) if isinstance(outcome, str) else outcome
                yield Message(body, reply_to=turn[client])

    def _wanted(self, client: str) -> bool:
        if time.monotonic() - self._retained[0] > POLL_SECONDS:
            self._retained = time.monotonic(), self._folder.standing().retained
        return client in self._retained[1]

    def extend_roster(self) -> None:
        """With the sites that have been added to the deployment."""
        roster = self._folder.manifest.clients
        if added := [client for client in self._sites.lines if client not in roster]:
            self._folder.amend(clients=(*roster, *added))
            for client in added:
                logger.info('Site "%s" has been added.', client, extra={"fields": {"event": "added", "client": client}})


def say_awaited(clients: set[str]) -> None:
    fields = {"event": "awaiting", "clients": sorted(clients)}
    logger.info("Too few sites are here. Missing: %s.", ", ".join(sorted(clients)), extra={"fields": fields})
