"""The Ray engine: a worker in an actor for each core."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from flwr.app import RecordDict

from fedunlearn import quiet
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.folder import RunFolder
from simulations.engines.packed import PackedGrid
from simulations.engines.worker import Worker

T = TypeVar("T")


class Actor(Worker):
    def __init__(self, home: str) -> None:
        os.environ["HOME"] = home  # Ray was started with a scratch home, and users' code needs the real one
        super().__init__()

    def do(self, job: Callable[[], T]) -> T:
        return job()


class Actors:
    """Ray starts when the first work comes, so a request that needs no client does not wait for it."""

    def __init__(self, folder: RunFolder, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._actors: list[Any] = []

    def count(self) -> int:
        if not self._actors:
            self._ray = self._cleanup.enter_context(private_ray())
            cores = int(self._ray.cluster_resources()["CPU"])
            wanted = min(cores // self._folder.settings.threads, len(self._folder.manifest.clients))
            self._wanted = max(1, wanted)
            self._actors = [self._spawn() for _ in range(self._wanted)]
            self._cleanup.callback(lambda: [self._ray.kill(actor) for actor in self._actors])
        return len(self._actors)

    def run(self, packs: Sequence[RecordDict], timeout: float) -> list[RecordDict | None]:
        deadline = time.monotonic() + timeout
        pending = [actor.run.remote(packed) for actor, packed in zip(self._actors, packs, strict=False)]
        return [self._collect(position, result, deadline) for position, result in enumerate(pending)]

    def do(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        count = self.count()
        pending = [self._actors[number % count].do.remote(job) for number, job in enumerate(jobs)]
        try:
            return list(self._ray.get(pending))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            for position in range(count):
                self._replace(position)
            raise FedUnlearnError(f"a Ray worker died ({type(error).__name__}). Run this again to go on.") from None

    def _collect(self, position: int, result: object, deadline: float) -> RecordDict | None:
        try:
            packed: RecordDict = self._ray.get(result, timeout=max(0.1, deadline - time.monotonic()))
        except self._ray.exceptions.RayError:
            self._replace(position)
            return None
        return packed

    def _replace(self, position: int) -> None:
        self._ray.kill(self._actors[position])
        self._actors[position] = self._spawn()

    def _spawn(self) -> Any:
        gpus = 0.99 / self._wanted if self._folder.settings.device == "cuda" else 0
        return self._ray.remote(Actor).options(num_cpus=1, num_gpus=gpus).remote(str(Path.home()))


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


@contextmanager
def private_ray() -> Iterator[Any]:
    """The caller's own Ray if it has started one, or else a private one that calls nobody."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        with _environment(quiet.ray_environment(Path(scratch))):
            import ray  # it reads some of the switches on import

            if not ray.is_initialized():
                ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
                cleanup.callback(ray.shutdown)
        yield ray


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name)
        os.environ.update(before)
