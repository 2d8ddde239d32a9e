"""The backend of a deployment: real sites, which come and go."""

import time
from collections.abc import Sequence

from fedunlearn.core.messages import Assignment, Results
from fedunlearn.flower import wire
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.deployed.registry import SiteRegistry
from fedunlearn.system.console import event, logger

GRACE_SECONDS = 30.0
"""Sites tend to return together. So after a start, and after the first one's return, the rest get this long."""


class SiteBackend(Backend):
    def __init__(self, folder: RunFolder, sites: SiteRegistry) -> None:
        self._folder, self._sites = folder, sites
        self._grace_ends, self._none_online = time.monotonic() + GRACE_SECONDS, False
        self._retained: tuple[float, frozenset[str]] = 0.0, frozenset()
        self._awaited: set[str] = set()

    def online(self) -> set[str]:
        """List the sites online. One that is to be erased is as good as offline, and so gets no messages."""
        while True:
            exclusions = self._folder.exclusions()
            online = self._sites.online() & exclusions.retained
            if online and self._none_online:
                self._grace_ends, self._none_online = time.monotonic() + GRACE_SECONDS, False
            if online >= exclusions.eligible:
                self._grace_ends = 0.0
            if time.monotonic() >= self._grace_ends:
                self._none_online = not online
                return online
            time.sleep(POLL_SECONDS)

    def ready(self) -> bool:
        online, eligible = self.online(), self._folder.exclusions().eligible
        begun = bool(self._folder.database.fact("served").get("rounds"))
        ready = len(online & eligible) >= self._sites.config.quorum(len(eligible), begun)
        if (awaited := set() if ready else set(eligible - online)) != self._awaited:
            self._awaited = awaited
            if awaited:
                say_awaited(awaited)
        return ready

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        online, self._retained = self.online(), (0.0, frozenset())
        sent = [given for given in assignments if given.client in online]
        contents = {a.client: (a.task, own) for a, own in zip(sent, wire.instructions(config, sent), strict=True)}
        return self._sites.exchange(contents, config.settings.timeout, 4 * config.layout.size, self._wanted)

    def _wanted(self, client: str) -> bool:
        if time.monotonic() - self._retained[0] > POLL_SECONDS:
            self._retained = time.monotonic(), self._folder.exclusions().retained
        return client in self._retained[1]

    def extend_roster(self) -> None:
        """Extend the roster with the sites that have been added to the deployment."""
        roster = self._folder.manifest.clients
        if added := [client for client in self._sites.sessions if client not in roster]:
            self._folder.amend(clients=(*roster, *added))
            for client in added:
                logger.info('Site "%s" has been added.', client, extra=event("added", client=client))


def say_awaited(clients: set[str]) -> None:
    missing = sorted(clients)
    logger.info("Too few sites are here. Missing: %s.", ", ".join(missing), extra=event("awaiting", clients=missing))
