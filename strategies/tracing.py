"""Answering `locate`, from any process: who has a target, and which models learnt from it."""

import time
from collections.abc import Callable

from fedunlearn.errors import Refused
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.storage import history
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.history import Whereabouts
from fedunlearn.storage.request import Found, Request, Target
from fedunlearn.storage.searches import Search
from fedunlearn.strategies import locating
from fedunlearn.strategies.backend import Backend

FindRows = Callable[[Request], Found | None]
"""Finds a request's rows at once, where the host has them, and refuses those that a client does not have."""


def trace(folder: RunFolder, target: Target, find_rows: FindRows) -> Whereabouts:
    exclusions = folder.exclusions()
    for client in target.clients or ():
        exclusions.require(client)
    if target.label is not None:
        folder.config.data.class_index(target.label)
    if target.samples and (folder.manifest.wrapped or not exclusions.retained.issuperset(target.clients or ())):
        raise Refused("this client cannot be asked about its rows. Locate the whole client instead.")
    search = _search(folder, target, find_rows) if target.client_rows else Search(target=target)
    gone = {client: state for client, state in exclusions.states.items() if state in ("forgotten", "barred")}
    unasked = {c: f"it is {state}" for c, state in gone.items() if target.subjects and c not in exclusions.retained}
    with folder.database.transaction(write=False):
        start = locating.first_round(folder, target, search.found)
        found = search.found or locating.of_whole_clients(folder, target)
        return history.whereabouts(folder, target, found, start, search.unanswered | unasked)


def answer_searches(folder: RunFolder, backend: Backend) -> None:
    for name, target in folder.searches.waiting().items():
        found, failed = locating.search(folder, backend, target)
        reasons = {client: failure.reason for client, failure in failed.items()}
        folder.searches.answer(name, Search(target=target, found=found, unanswered=reasons))


def _search(folder: RunFolder, target: Target, find_rows: FindRows) -> Search:
    while (found := find_rows(Request(target=target))) is None:
        if folder.manifest.deployed and not folder.is_locked():
            raise Refused("only the sites know what they have, and the server is not running. Start it first.")
        with folder.searches.posted(target) as name:
            while (search := folder.searches.get(name)).found is None and folder.is_locked():
                time.sleep(POLL_SECONDS)
        if search.found:
            return search
    return Search(target=target, found=found)
