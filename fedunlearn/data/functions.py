"""A user's `module:function`, which returns a client's torch Dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedunlearn.core import seeding
from fedunlearn.data import loaders, subjects
from fedunlearn.data.datasets import Reader, blaming
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Contents
from fedunlearn.system import generators, plugins
from fedunlearn.system.console import logger


@dataclass(frozen=True)
class Function:
    """A function that is called with a client's id, or with nothing for the test rows."""

    name: str
    home: Path | None
    settings: Settings
    client: str | None = None

    @property
    def origin(self) -> str:
        return self.name if self.client is None else f'{self.name}("{self.client}")'

    def read(self) -> Contents:
        """Read its Dataset, or its pair of Datasets to train and to test on."""
        return self._contents(self._readers())

    def read_repeatably(self) -> Contents:
        """Read it, and refuse it unless a second call gives the same rows: no round could be run again."""
        readers = self._readers()
        contents = self._contents(readers)
        readers[0].require_same(self._readers()[0])
        return contents

    def read_as_version_2(self) -> Contents:
        """Read it as older runs did, whose rows are those of one pass over all of a loader's Dataset."""
        with self._called() as parts:
            if any(isinstance(part, DataLoader) and loaders.leaves_out_rows(part) for part in parts):
                logger.warning(
                    "This run ignores the sampler of %s, as it did from its start. Train again.", self.origin
                )
            listed = [_listed(part.dataset if isinstance(part, DataLoader) else part) for part in parts]
        return Contents(*(Reader(self.origin, part, self.settings, version=2).table() for part in listed))

    def _contents(self, readers: Sequence[Reader]) -> Contents:
        rows, *test = (reader.table() for reader in readers)
        return Contents(rows if self.client is None else subjects.checked(rows, self.settings.data), *test)

    def _readers(self) -> list[Reader]:
        with self._called() as parts:
            datasets = [loaders.dataset_of(self.origin, p) if isinstance(p, DataLoader) else p for p in parts]
            return [Reader(self.origin, d if _is_indexed(d) else list(d), self.settings) for d in datasets]

    @contextmanager
    def _called(self) -> Iterator[Sequence[Any]]:
        """Call it with the generators seeded, and yield its one or two Datasets while they still are."""
        function, client = plugins.load(self.name, self.home or Path.cwd()), self.client
        with blaming(self.origin), generators.seeded(seeding.seed_for(self.settings.seed, "dataset", client or "")):
            made = function() if client is None else function(_as_declared(function, client))
            first = made[0] if isinstance(made, tuple | list) and made else None
            if isinstance(made, tuple) and isinstance(first, Tensor | np.ndarray):
                raise Refused(f"{self.origin} returned arrays, not a Dataset. Wrap them in a TensorDataset.")
            several = isinstance(first, Dataset | DataLoader) or (
                isinstance(made, tuple) and len(made) == 2 and not isinstance(first, tuple | Mapping)
            )
            if several and len(made) != 2:
                raise Refused(f"{self.origin} returned {len(made)} Datasets. Return one, or (train, test).")
            for part in made if several else [made]:
                if isinstance(part, Mapping | str) or not (_is_indexed(part) or hasattr(part, "__iter__")):
                    raise Refused(f"{self.origin} returned a {type(part).__name__}, not a torch Dataset.")
            yield made if several else [made]


def _as_declared(function: Any, client: str) -> str | int:
    """Give the client's id as the type that the function declares. Flower's apps number their partitions."""
    first = next(iter(plugins.signature(function).parameters.values()), None)
    return int(client) if first and first.annotation in (int, "int") else client


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _listed(dataset: Any) -> list[Any]:
    return [dataset[i] for i in range(len(dataset))] if _is_indexed(dataset) else list(dataset)
