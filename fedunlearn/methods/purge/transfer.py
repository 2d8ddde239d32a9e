"""The transfer set: the server's own rows, on which teachers pass on what they know."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import keyed_ids, seeding
from fedunlearn.core.omitted import RowNames
from fedunlearn.methods.purge.plan import TeachingPlan


@dataclass(frozen=True)
class Shard:
    """One student's rows, in the order of their slices.

    A row that is left out stays as a gap of zeros. How a teacher's sums are rounded depends on a row's place in its
    batch, so the labels that it gave before are the very ones that it would give now.
    """

    x: Tensor
    keys: seeding.Keys
    kept: NDArray[np.bool_]
    subjects: seeding.Keys | None = None
    """The start of the keyed hash of each row's subject, where the rows have any."""

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Shard:
        subjects = tensors["subjects"].numpy().view(np.uint64) if "subjects" in tensors else None
        return cls(tensors["x"], tensors["keys"].numpy().view(np.uint64), tensors["kept"].numpy(), subjects)

    def tensors(self) -> dict[str, Tensor]:
        keys = {"keys": self.keys} | ({} if self.subjects is None else {"subjects": self.subjects})
        hashes = {name: torch.tensor(values.view(np.int64)) for name, values in keys.items()}
        return {"x": self.x, "kept": torch.tensor(self.kept)} | hashes

    def named(self, ids: RowNames, subjects: Sequence[str] = ()) -> seeding.Keys:
        """List the keys of the rows that have these record ids, or are about these people, gaps included."""
        about = self.subjects is not None and np.isin(self.subjects, keyed_ids.prefixes(subjects))
        return np.unique(self.keys[(ids.positions(self.keys, "record") >= 0) | about])

    def without(self, keys: seeding.Keys) -> Shard:
        narrowed = replace(self, kept=self.kept & ~np.isin(self.keys, keys))
        return replace(narrowed, x=narrowed.blank(self.x))

    def blank(self, values: Tensor) -> Tensor:
        """Copy something that has an entry for each row, with zeros in the gaps."""
        return values.index_fill(0, torch.from_numpy(np.flatnonzero(~self.kept)), 0)


def shards(plan: TeachingPlan, x: Tensor, keys: seeding.Keys, subjects: seeding.Keys | None = None) -> Iterator[Shard]:
    owners = plan.shard_of(keys)
    for student in plan.students:
        rows = np.flatnonzero(owners == student)
        rows = rows[np.lexsort((keys[rows], plan.slice_of(student, keys[rows])))]
        yield Shard(
            x[torch.from_numpy(rows)],
            keys[rows],
            np.ones(len(rows), bool),
            None if subjects is None else subjects[rows],
        )
