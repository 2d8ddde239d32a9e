"""Counting the bytes that pass between the server and its clients."""

from collections.abc import Sequence

from fedunlearn.core.messages import Assignment, Body, Results
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.update_writer import UpdateWriter


class MeteredBackend(LocalBackend):
    """A local backend that appends to `sent` the bytes of the tensors in each exchange's tasks and replies."""

    def __init__(self, folder: RunFolder, sent: list[int]) -> None:
        super().__init__(folder)
        self._sent = sent

    def run_into(self, writer: UpdateWriter | None, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        results = super().run_into(writer, config, assignments)
        bodies = (b for b in (*results.values(), *(given.task for given in assignments)) if isinstance(b, Body))
        written = 4 * config.layout.size * len(writer.clients) if writer else 0  # real clients would have sent these
        self._sent.append(written + sum(tensor.nbytes for body in bodies for tensor in body.tensors().values()))
        return results
