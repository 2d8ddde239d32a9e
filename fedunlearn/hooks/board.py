"""A run's figures as TensorBoard's event files."""

import time
from collections.abc import Iterator
from typing import Any

from fedunlearn.errors import Refused
from fedunlearn.hooks import events
from fedunlearn.storage import status
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.outputs import BOARD, BOARD_FILES

Point = tuple[str, int, float | None]
"""A tag, a round, and a value if there is one."""
OF_A_REQUEST = ("seconds", "client_work")


class Board:
    """Keeps the files equal to the ledger. A request rewrites past rounds, so after each they are written anew."""

    def __init__(self, folder: RunFolder) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise Refused('it needs the tensorboard extra: `pip install ".[tensorboard]"` in a clone.') from None
        self._folder, self._path, self._event, self._open = folder, folder.path / BOARD, Event, EventFileWriter
        self._writer: Any = None
        self._receipt, self._round = "", 0
        self._measured: list[Point] = []

    def catch_up(self) -> bool:
        """Write some of what is missing, and say whether there was any.

        It is one transaction, so no erasure is published between the reading of a figure and its writing.
        """
        with self._folder.database.transaction(write=False):
            latest, points = events.Cursor.latest(self._folder), list[Point]()
            if latest.receipt != self._receipt or not any(self._path.glob(BOARD_FILES)):
                self._start_again()
                self._receipt, points = latest.receipt, list(self._of_requests())
            for number in range(self._round + 1, latest.round + 1)[: events.MOST_ROUNDS]:
                figures, self._round = events.round_figures(self._folder, number), number
                points += [(f"train/{name}", number, value) for name, value in figures.items() if name != "round"]
            if (measured := self._of_the_model(latest.round)) != self._measured:
                points += measured
                self._measured = measured
            for tag, step, value in points:
                if value is not None:
                    summary = {"value": [{"tag": tag, "simple_value": value}]}
                    self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=summary))
            self._writer.flush()
        return bool(points)

    def _start_again(self) -> None:
        if self._writer:
            self._writer.close()
        for path in self._path.glob(BOARD_FILES):
            path.unlink(missing_ok=True)
        self._writer, self._round, self._measured = self._open(str(self._path)), 0, []

    def _of_requests(self) -> Iterator[Point]:
        """Give each request's cost, with its place in the order of requests for a step."""
        for number, request in enumerate(self._folder.requests.all(), 1):
            if request.state == "done":
                yield from ((f"request/{name}", number, getattr(request, name)) for name in OF_A_REQUEST)

    def _of_the_model(self, rounds: int) -> list[Point]:
        measured = status.metrics(self._folder.database.fact("served") or {})
        return [(f"test/{name}", rounds, value) for name, value in measured.items()]
