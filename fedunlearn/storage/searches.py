"""Questions for the process that holds a run, which alone can ask real sites where a target's rows are."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from fedunlearn.storage.database import Database
from fedunlearn.storage.request import Found, Target

PREFIX = "search/"


class Search(BaseModel, frozen=True):
    target: Target
    found: Found | None = None
    unanswered: dict[str, str] = {}


class Searches:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def posted(self, target: Target) -> Iterator[str]:
        """Keep a question on the ledger, under the name that is yielded, for as long as the block lasts."""
        name = PREFIX + secrets.token_hex(8)
        self._database.set_fact(name, Search(target=target).model_dump(mode="json"))
        try:
            yield name
        finally:
            self._database.execute("DELETE FROM facts WHERE name = ?", name)

    def get(self, name: str) -> Search:
        return Search(**self._database.fact(name))

    def waiting(self) -> dict[str, Target]:
        rows = self._database.execute("SELECT name, value FROM facts WHERE name GLOB ?", f"{PREFIX}*")
        searches = {name: Search.model_validate_json(value) for name, value in rows}
        return {name: search.target for name, search in searches.items() if search.found is None}

    def answer(self, name: str, search: Search) -> None:
        self._database.execute("UPDATE facts SET value = ? WHERE name = ?", search.model_dump_json(), name)
