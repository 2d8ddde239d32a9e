"""Worker processes on this machine, in the standard library's pool."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from joblib.externals.loky.backend.context import LokyContext

from fedunlearn.settings.data import is_function
from fedunlearn.settings.model import HUB
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.backends.worker import Worker, process_worker
from fedunlearn.system import plugins
from fedunlearn.system.background import Background, can_fork
from fedunlearn.system.processes import die_with_parent, keep_freed_memory, memory_file


class WorkerPool:
    """Its workers are forked, with the data and the user's code in place, only if this process has no other thread.

    Otherwise they are new interpreters, which take seconds to start. Loky's way of starting those needs no
    `if __name__ == "__main__"` in the caller's script.
    """

    def __init__(self, worker: Worker, count: int, config: RunConfig) -> None:
        self.forked = can_fork()
        context = multiprocessing.get_context("fork") if self.forked else LokyContext()
        arguments = (worker if self.forked else None, count, os.getpid())
        self._executor = ProcessPoolExecutor(count, context, _start, arguments)
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # `can_fork` has seen to the threads
            self._started = [self._executor.submit(_can_build, None if self.forked else config) for _ in range(count)]

    @property
    def ready(self) -> bool:
        """Whether the workers have started and have the user's code, which new interpreters may be unable to import."""
        return self.forked or all(call.done() and not call.exception() for call in self._started)

    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[T | None]:
        """Run jobs, and give `None` for each that was lost. After a loss the pool is of no more use."""
        with ExitStack() as stack, suppress(BrokenProcessPool):
            # Tensors pass through a file in memory several times faster than through the pool's own pipes.
            files = [stack.enter_context(memory_file()) for _ in jobs]
            calls = [self._executor.submit(_run, _put(job, file)) for job, file in zip(jobs, files, strict=True)]
            done = wait(calls, timeout and min(timeout, threading.TIMEOUT_MAX)).done
            lost = [call not in done or isinstance(call.exception(), BrokenProcessPool) for call in calls]
            return [
                None if gone else call.result() or _take(f) for gone, call, f in zip(lost, calls, files, strict=True)
            ]
        return [None] * len(jobs)

    def close(self) -> None:
        for process in list(self._executor._processes.values()):  # `kill_workers` would not wait for them
            with suppress(ProcessLookupError):
                if process.pid and process.exitcode is None:
                    os.kill(process.pid, signal.SIGKILL)
        self._executor.shutdown(cancel_futures=True)


def _start(parents: Worker | None, count: int, parent: int) -> None:
    die_with_parent(signal.SIGKILL)  # a forked one shares the run's lock
    if os.getppid() != parent:  # it died while this one started
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    keep_freed_memory()
    vars(process_worker()).update(vars(parents) if parents else {})
    process_worker().data.sharers = count


def _can_build(config: RunConfig | None) -> None:
    if config:
        source = config.settings.data.source
        for name in (*config.settings.site_code, source):
            if is_function(name) and not name.startswith(HUB):
                plugins.load(name, config.home)


def _run(path: str) -> None:
    """Do a job on a new thread. A forked one remembers an OpenMP team that it has lost, and would wait for it."""
    with Path(path).open("r+b", buffering=0) as file:
        (job := Background()).submit(lambda: _put(_take(file)(), file))
        job.wait()
    sys.stdout.flush()


def _put(value: object, file: IO[bytes]) -> str:
    """Write a value, and return the path under which another process can open the file."""
    file.seek(0)
    pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _take(file: IO[bytes]) -> Any:
    file.seek(0)
    return pickle.load(file)
