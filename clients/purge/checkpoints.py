"""A teacher's checkpoints, each named for the rows that it has seen, so that a stale one is never taken up."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from fedunlearn.core.rows import Rows
from fedunlearn.core.state_dicts import sha256
from fedunlearn.core.task import BATCH
from fedunlearn.storage import disk


class Checkpoints:
    """A teacher's checkpoint files, each named by the hash of the slices up to it and then that of its own bytes."""

    def __init__(self, folder: Path, run: str, slices: Iterable[Rows]) -> None:
        self._folder = folder
        self._names: list[str] = []
        seen = hashlib.sha256(run.encode())
        for rows in slices:
            for x in [rows.x] if isinstance(rows.x, Tensor) else rows.x.split(BATCH):
                seen.update(rows.keys.tobytes() + sha256({"x": x, "y": rows.y}).encode())
            self._names.append(seen.hexdigest()[:32])

    def roll_back(self, to_start: bool) -> None:
        """Delete every checkpoint that has seen a row which is now left out, and any that is half written."""
        self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._folder.mkdir(exist_ok=True, mode=0o700)
        for path in self._folder.iterdir():
            if to_start or path.suffix != ".safetensors" or path.stem.partition("-")[0] not in self._names:
                path.unlink()
        disk.sync(self._folder)

    def latest(self) -> tuple[int, dict[str, Tensor] | None]:
        """Count the slices done, and read the checkpoint after them. A damaged one is deleted, and trained again."""
        for number in reversed(range(len(self._names))):
            for path in self._folder.glob(f"{self._names[number]}-*"):
                if path == self._path(number, data := path.read_bytes()):
                    return number + 1, load(data)
                path.unlink()
        return 0, None

    def save(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        data = save(dict(tensors))
        disk.write(self._path(number, data), data)

    def _path(self, number: int, data: bytes) -> Path:
        return self._folder / f"{self._names[number]}-{hashlib.sha256(data).hexdigest()[:32]}.safetensors"
