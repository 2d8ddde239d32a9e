"""The Ray engine: a worker in an actor for each core, of this machine or of the cluster at `RAY_ADDRESS`."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.folder import RunFolder, is_run
from simulations.engines.cluster import joined_ray, real_home, restore_home
from simulations.engines.packed import STARTUP_SECONDS, Pack, PackedGrid
from simulations.engines.worker import Worker

T = TypeVar("T")

PATIENCE = 10.0
"""Seconds that other actors get once the first is ready. Those that come later join in from then on."""


class Actor(Worker):
    def __init__(self, home: str | None) -> None:
        restore_home(home)
        super().__init__()
        self.holdings.sharers = os.cpu_count() or 1

    def sees(self, run: Path) -> bool:
        return is_run(run)

    def do(self, job: Callable[[], T]) -> T:
        return job()


class Actors:
    """Ray starts when the first work comes, so a request that needs no client does not wait for it."""

    def __init__(self, folder: RunFolder, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._ray: Any = None
        self._ready: list[Any] = []
        self._unproven: dict[Any, Any] = {}
        """Actors that are starting, or that may have died, by the call that will tell."""

    def count(self) -> int:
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

    def run(self, packs: Sequence[Pack], timeout: float) -> list[Pack | None]:
        deadline, actors = time.monotonic() + timeout, self._ready[: len(packs)]
        pending = [actor.run.remote(pack) for actor, pack in zip(actors, packs, strict=True)]
        answers = [self._collect(actor, result, deadline) for actor, result in zip(actors, pending, strict=True)]
        if any(answer is None for answer in answers):
            self._doubt_all()
        return answers

    def do(self, jobs: Sequence[Callable[[], T]], again: bool = True) -> list[T]:
        count = self.count()
        try:
            return list(self._ray.get([self._ready[number % count].do.remote(job) for number, job in enumerate(jobs)]))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            self._doubt_all()
            if again:
                return self.do(jobs, again=False)
            raise FedUnlearnError(f"a Ray worker died ({type(error).__name__}). Run this again to go on.") from None

    def _collect(self, actor: Any, result: object, deadline: float) -> Pack | None:
        try:
            pack: Pack = self._ray.get(result, timeout=max(0.1, deadline - time.monotonic()))
        except self._ray.exceptions.RayError:
            self._ray.kill(actor)
            self._ready.remove(actor)
            return None
        return pack

    def _doubt_all(self) -> None:
        """A lost node takes all of its actors, and work that is tried again must not go to another of them."""
        while self._ready:
            self._question(self._ready.pop())

    def _question(self, actor: Any) -> None:
        self._unproven[actor.sees.remote(self._folder.path)] = actor

    def _admit(self, seconds: float) -> None:
        calls = list(self._unproven)
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else ():
            try:
                if not self._ray.get(call):
                    raise Refused(f"a Ray node cannot see {self._folder.path}. Put it on a disk that all nodes share.")
                self._ready.append(self._unproven.pop(call))
            except self._ray.exceptions.RayError as error:
                if getattr(error, "actor_init_failed", False):
                    raise Refused(f"a Ray node cannot start a worker. Is FedUnlearn installed there? {error}") from None
                self._ray.kill(self._unproven.pop(call))

    def _top_up(self) -> None:
        settings, resources = self._folder.settings, self._ray.cluster_resources()
        cores = min(settings.threads, int(resources.get("CPU", 1)))
        wanted = min(int(resources.get("CPU", 0)) // cores, settings.workers or len(self._folder.manifest.clients))
        gpus = gpu_share(resources.get("GPU", 0), wanted) if settings.device == "cuda" else 0
        for _ in range(wanted - len(self._unproven)):
            self._question(self._ray.remote(Actor).options(num_cpus=cores, num_gpus=gpus).remote(real_home()))


class RayGrid(PackedGrid):
    """The actors run the server's own jobs too."""

    def __init__(self, folder: RunFolder, actors: Actors) -> None:
        super().__init__(folder, actors)
        self._actors = actors

    def lanes(self) -> int:
        return self._actors.count()

    def run_jobs(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        return self._actors.do(jobs)


@contextmanager
def ray_grid(folder: RunFolder) -> Iterator[PackedGrid]:
    with ExitStack() as cleanup:
        yield RayGrid(folder, Actors(folder, cleanup))


def gpu_share(gpus: float, workers: int) -> float:
    """Each worker's part of a GPU, so that they spread evenly over all of them.

    >>> gpu_share(gpus=2, workers=8), gpu_share(gpus=4, workers=2)
    (0.2475, 0.99)
    """
    if gpus < 1:
        raise Refused('the setting device is "cuda", but Ray has no GPU.')
    return 0.99 / max(1, math.ceil(workers / gpus))
