"""The queue of requests, in the order in which they were accepted."""

from functools import lru_cache

from fedunlearn.errors import NotFound
from fedunlearn.storage.database import Database
from fedunlearn.storage.request import Request

_parse = lru_cache(maxsize=4096)(Request.model_validate_json)  # the loop reads them all before each round


class Requests:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Request]:
        with self._database.reading():
            return [_parse(body) for body in self.bodies()]

    def bodies(self) -> list[str]:
        """Read the JSON as it was written, which is what signatures cover."""
        return [row[0] for row in self._database.execute("SELECT body FROM requests ORDER BY number")]

    def waiting(self) -> list[Request]:
        return [request for request in self.all() if not request.finished]

    def get(self, request_id: str) -> Request:
        rows = self._database.execute("SELECT body FROM requests WHERE id = ?", request_id)
        if not rows:
            raise NotFound(f'no request "{request_id}". `fedunlearn status` lists them.')
        with self._database.reading():
            return _parse(rows[0][0])

    def save(self, request: Request) -> Request:
        sql = "INSERT INTO requests (id, body) VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET body = excluded.body"
        self._database.execute(sql, request.id, request.model_dump_json())
        return request

    @property
    def accuracy_wanted(self) -> bool:
        """Whether another process waits for the served model's accuracy at the sites."""
        return bool(self._database.fact("measure"))

    @accuracy_wanted.setter
    def accuracy_wanted(self, wanted: bool) -> None:
        self._database.set_fact("measure", wanted)
