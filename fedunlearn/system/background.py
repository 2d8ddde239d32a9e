"""Work that goes on beside the main thread's, such as writing one round while the next is computed."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

MAX_WAIT_SECONDS = 2.0


class _Job(threading.Thread):
    error: BaseException | None = None

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            self.error = error


class Background:
    """Runs one job at a time, each on a thread that ends with it."""

    _job: _Job | None = None

    def submit(self, work: Callable[..., object], *arguments: object) -> None:
        self.wait()
        self._job = _Job(target=work, args=arguments, name="background")
        self._job.start()

    def wait(self) -> None:
        """Wait for the last job to end, and raise its error if it had one."""
        job, self._job = self._job, None
        if job:
            job.join()
            if job.error:
                raise job.error


def has_other_threads() -> bool:
    """Say whether Python runs any thread besides this one and background jobs."""
    return sum(not isinstance(thread, _Job) for thread in threading.enumerate()) > 1


def can_fork() -> bool:
    """Let any background jobs end, and say whether no other thread can then hold a lock that a child would inherit.

    A thread that Python has joined still runs for a moment, and frees its BLAS buffers under a lock. So the system's
    own list must show that every other thread sleeps, as the idle ones of OpenMP do.
    """
    for thread in threading.enumerate():
        if isinstance(thread, _Job):
            thread.join()
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while threading.active_count() == 1 and time.monotonic() < deadline:
        if _others_sleep() and _others_sleep():  # one pass may miss a thread that another woke as it went
            return True
        time.sleep(0.001)
    return False


def _others_sleep() -> bool:
    others = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != threading.get_native_id()]
    try:
        return all("State:\tS" in (task / "status").read_text() for task in others)
    except OSError:
        return False  # one ended just now
