"""End the futures of a cleaner that is never closed."""

import logging
import threading
import weakref
from contextlib import suppress

from fedunlearn.online.requests import DeleteQueue


class ExitGuard:
    """Fails the waiting requests when their cleaner is collected, or when Python exits.

    Serving would be no use by then: the model has been saved or dropped, with the data still in it.
    """

    def __init__(self, owner: object, queue: DeleteQueue) -> None:
        report = logging.getLogger(__name__).error  # a warning would surface in whatever code was running
        self._end = weakref.finalize(owner, queue.abandon, "The LMCleaner came to an end without `close()`", report)
        self._armed = False
        self.note_training_thread()

    def note_training_thread(self) -> None:
        self._training_thread = threading.current_thread()

    def arm(self) -> None:
        """End the futures before Python joins its threads at exit.

        It runs finalisers only after that, so a thread that waits on a future would hang the exit.
        """
        if not self._armed:
            self._armed = True
            with suppress(RuntimeError):  # the exit has begun
                threading._register_atexit(self._on_exit)  # type: ignore[attr-defined]

    def _on_exit(self) -> None:
        if self._training_thread is threading.main_thread() or not self._training_thread.is_alive():
            self._end()
