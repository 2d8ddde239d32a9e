"""The one seam between the server and its clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from fedunlearn.core.messages import Assignment, Results
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.update_writer import UpdateWriter


class Backend(ABC):
    """Runs typed tasks on clients: in this process, on Ray, or over a Flower `Grid`."""

    @abstractmethod
    def online(self) -> Collection[str]:
        """List the clients that can be reached now."""

    @abstractmethod
    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        """Have each client do its task within the run's timeout. A client has at most one."""

    def run_into(self, writer: UpdateWriter, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        """Have clients train. Workers may put the updates into `writer` themselves, and reply without weights."""
        return self.run(config, assignments)

    def ready(self) -> bool:
        """Say whether enough clients are there to train. Requests are served either way."""
        return True

    def parallelism(self) -> int:
        """Say how many long tasks, or jobs of the server's own, can run at once. Workers may start for it."""
        return 1

    def run_jobs[T](self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Do work of the server's own, never at a client. A job may be copied to another process."""
        return [job() for job in jobs]


class NobodyOnline(Backend):
    """The backend of a deployed run in any process but its server."""

    def online(self) -> Collection[str]:
        return ()

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        return {}
