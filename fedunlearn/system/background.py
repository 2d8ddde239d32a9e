"""Work that goes on beside the main thread's, such as writing one round while the next is computed."""

import threading
from collections.abc import Callable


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

    def submit(self, work: Callable[..., None], *arguments: object) -> None:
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


def is_only_thread() -> bool:
    """Let any background jobs end, and say whether this is then the process's only thread."""
    for thread in threading.enumerate():
        if isinstance(thread, _Job):
            thread.join()
    return threading.active_count() == 1
