"""Counting the bytes that pass between the server and its clients."""

from collections.abc import Sequence

from fedunlearn.core.messages import Assignment, Body, Results
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.storage.folder import RunFolder


class Meter:
    """A local engine that counts the bytes of the tensors in all tasks and replies."""

    bytes = 0

    def __call__(self, folder: RunFolder) -> LocalBackend:
        return _Metered(folder, self)


class _Metered(LocalBackend):
    def __init__(self, folder: RunFolder, meter: Meter) -> None:
        super().__init__(folder)
        self._meter = meter

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        results = super().run(config, assignments)
        bodies = (b for b in (*results.values(), *(given.task for given in assignments)) if isinstance(b, Body))
        self._meter.bytes += sum(tensor.nbytes for body in bodies for tensor in body.tensors().values())
        return results
