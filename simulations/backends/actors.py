"""The Ray backend: a worker in an actor for each core, of this machine or of the cluster at `RAY_ADDRESS`."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.simulations.backends.base import STARTUP_SECONDS, WorkerBackend
from fedunlearn.simulations.backends.cluster import joined_ray, real_home, restore_home
from fedunlearn.simulations.backends.worker import process_worker
from fedunlearn.storage.folder import RunFolder, is_run
from fedunlearn.strategies.backend import Backend
from fedunlearn.system.processes import keep_freed_memory

PATIENCE = 10.0
"""Seconds that other actors get once the first is ready. Those that come later join in from then on."""


class Actor:
    def __init__(self, home: str | None) -> None:
        restore_home(home)
        keep_freed_memory()
        process_worker().data.sharers = os.cpu_count() or 1

    def sees(self, run: Path) -> bool:
        return is_run(run)

    def do[T](self, job: Callable[[], T]) -> T:
        return job()


class RayBackend(WorkerBackend):
    """Ray starts when the first work comes, so a request that needs no client does not wait for it."""

    def __init__(self, folder: RunFolder, cleanup: ExitStack) -> None:
        super().__init__(folder)
        self._cleanup = cleanup
        self._ray: Any = None
        self._ready: list[Any] = []
        self._unproven: dict[Any, Any] = {}
        """Actors that are starting, or that may have died, by the call that will tell."""

    def parallelism(self) -> int:
        if self._ray is None:
            self._ray = self._cleanup.enter_context(joined_ray())
            self._cleanup.callback(lambda: [self._ray.kill(a) for a in (*self._ready, *self._unproven.values())])
        deadline = time.monotonic() + STARTUP_SECONDS
        if not self._ready:
            self._top_up()
        self._admit(0 if self._ready else PATIENCE)
        while not self._ready:
            if time.monotonic() > deadline:
                raise FedUnlearnError(f"Ray had no free core for a worker within {STARTUP_SECONDS:g} s.")
            self._top_up()
            self._admit(PATIENCE)
        return len(self._ready)

    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[T | None]:
        count, deadline = self.parallelism(), timeout and time.monotonic() + timeout
        actors = [self._ready[number % count] for number in range(len(jobs))]
        pending = [actor.do.remote(job) for actor, job in zip(actors, jobs, strict=True)]
        results = [self._collect(actor, call, deadline) for actor, call in zip(actors, pending, strict=True)]
        if any(result is None for result in results):
            self._doubt_all()
        return results

    def _collect(self, actor: Any, call: object, deadline: float | None) -> Any:
        try:
            return self._ray.get(call, timeout=deadline and max(0.1, deadline - time.monotonic()))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError:
            self._ray.kill(actor)
            self._ready = [other for other in self._ready if other is not actor]
            return None

    def _doubt_all(self) -> None:
        """A lost node takes all of its actors, and work that is tried again must not go to another of them."""
        while self._ready:
            self._question(self._ready.pop())

    def _question(self, actor: Any) -> None:
        self._unproven[actor.sees.remote(self.folder.path)] = actor

    def _admit(self, seconds: float) -> None:
        calls = list(self._unproven)
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else ():
            try:
                if not self._ray.get(call):
                    raise Refused(f"a Ray node cannot see {self.folder.path}. Put it on a disk that all nodes share.")
                self._ready.append(self._unproven.pop(call))
            except self._ray.exceptions.RayError as error:
                if getattr(error, "actor_init_failed", False):
                    raise Refused(f"a Ray node cannot start a worker. Is FedUnlearn installed there? {error}") from None
                self._ray.kill(self._unproven.pop(call))

    def _top_up(self) -> None:
        settings, resources = self.folder.settings, self._ray.cluster_resources()
        cores = min(settings.threads, int(resources.get("CPU", 1)))
        wanted = min(int(resources.get("CPU", 0)) // cores, settings.workers or len(self.folder.manifest.clients))
        gpus = gpu_share(resources.get("GPU", 0), wanted) if settings.device == "cuda" else 0
        for _ in range(wanted - len(self._unproven)):
            self._question(self._ray.remote(Actor).options(num_cpus=cores, num_gpus=gpus).remote(real_home()))


@contextmanager
def ray_backend(folder: RunFolder) -> Iterator[Backend]:
    with ExitStack() as cleanup:
        yield RayBackend(folder, cleanup)


def gpu_share(gpus: float, workers: int) -> float:
    """Each worker's part of a GPU, so that they spread evenly over all of them.

    >>> gpu_share(gpus=2, workers=8), gpu_share(gpus=4, workers=2)
    (0.2475, 0.99)
    """
    if gpus < 1:
        raise Refused('the setting device is "cuda", but Ray has no GPU.')
    return 0.99 / max(1, math.ceil(workers / gpus))
