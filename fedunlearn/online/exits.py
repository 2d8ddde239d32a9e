"""End the futures of a cleaner that is never closed."""

import logging
import threading
import weakref
from contextlib import suppress

from fedunlearn.online.requests import DeleteQueue


class Lifeline:
    """Serving would be no use by then: the model has been saved or dropped, with the data still in it."""

    def __init__(self, owner: object, queue: DeleteQueue) -> None:
        report = logging.getLogger(__name__).error  # a warning would surface in whatever code was running
        self._end = weakref.finalize(owner, queue.abandon, "The LMCleaner came to an end without `close()`", report)
        self._armed = False
        self.note_trainer()

    def note_trainer(self) -> None:
        self._trainer = threading.current_thread()

    def arm(self) -> None:
        """Python joins its threads before it runs finalisers, so one that waits on a future would hang the exit."""
        if not self._armed:
            self._armed = True
            with suppress(RuntimeError):  # the exit has begun
                threading._register_atexit(self._on_exit)  # type: ignore[attr-defined]

    def _on_exit(self) -> None:
        if self._trainer is threading.main_thread() or not self._trainer.is_alive():
            self._end()
