"""One number or several for each row. The model learns them scaled, and `predict` answers in the user's units."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core.schema import Column, Scaling, Schema
from fedunlearn.core.task import Sum, Sums, Task
from fedunlearn.data import amounts, scaling
from fedunlearn.data.targets import Targets
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.scaling import LINEAR
from fedunlearn.standalone.table import Table
from fedunlearn.system.console import logger
from fedunlearn.tasks.counts import means

FARTHEST = 32.0
"""In scales: the most that a site's targets or errors are believed to be, on average."""
STRATA, BIAS = 5, 2.0


class NumberTargets(Targets):
    def describe(self, inputs: Schema, table: Table, settings: Settings) -> Schema:
        columns = [Column(name=n, role="number", scaling=scaling.measure(v)) for n, v in amounts.of(table).items()]
        return inputs.model_copy(update={"targets": tuple(columns)})

    def agree(self, agreed: Schema, parts: Sequence[tuple[str, Schema]], settings: Settings) -> Schema:
        usual = statistics.mode(len(own.targets) for _, own in parts)
        for origin, own in parts:
            if len(own.targets) != usual or not usual:
                raise Refused(f"{origin} has {len(own.targets)} targets for each row, but others have {usual}.")
        columns = [
            Column(
                name=statistics.mode(view.name for view in views),
                role="number",
                scaling=scaling.combine([view.scaling for view in views if view.scaling]),
            )
            for views in zip(*(own.targets for _, own in parts), strict=True)
        ]
        if not all(column.scaling for column in columns):
            logger.warning("No client has enough targets to scale them by. Name a public sample in data.reference.")
        return agreed.model_copy(update={"targets": tuple(columns)})

    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        if not len(table):
            return np.empty((0, schema.outputs), np.float32)
        values, (centre, scale) = np.stack([*amounts.of(table).values()], 1), _units(schema).numpy()
        if values.shape[1] != schema.outputs:
            raise Refused(f"{table.origin} has {values.shape[1]} targets a row, but this run has {schema.outputs}.")
        return np.asarray((values - centre) / scale, np.float32)

    def strata(self, table: Table) -> NDArray[Any]:
        first = next(iter(amounts.of(table).values()))
        return np.searchsorted(np.quantile(first, np.arange(1, STRATA) / STRATA), first)


class Regression(Task):
    targets = NumberTargets()
    main_metric = "r2"

    @property
    def summed(self) -> Mapping[str, Sum]:
        each = self.schema.outputs
        far = FARTHEST if all(column.scaling for column in self.schema.targets) else amounts.LARGEST
        squares = Sum((each, 1), far**2)
        return {"targets": Sum((each, 2), far), "squares": squares, "errors": Sum((each, 1), far), "squared": squares}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute half the squared error. Far errors count linearly, so that no outlier makes training diverge."""
        return F.huber_loss(outputs, targets, delta=LINEAR)

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        y = targets.double()[..., None]
        errors = (outputs[..., None] - y).abs().nan_to_num(amounts.LARGEST).clamp(max=amounts.LARGEST)
        signed = torch.cat([y.relu(), (-y).relu()], 2)
        parts = {"targets": signed, "squares": y**2, "errors": errors, "squared": errors**2}
        return {name: values.sum(0) for name, values in parts.items()}

    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        scale, (above, below) = _units(self.schema)[1], sums["targets"].T / rows
        squares, errors, squared = (sums[name][:, 0] / rows for name in ("squares", "errors", "squared"))
        variance = squares - (above - below) ** 2
        variance[variance <= 1e-12 * squares] = torch.nan
        return means(rmse=scale * squared.sqrt(), mae=scale * errors, r2=1 - squared / variance)

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Compute the KL between Gaussians at the two answers, whose deviation is the target's scale."""
        return float((outputs.double() - reference).square().mean()) / 2

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.exported(outputs).squeeze(1)

    def exported(self, outputs: Tensor) -> Tensor:
        centre, scale = _units(self.schema).to(outputs)
        return torch.addcmul(centre, outputs, scale)

    def biased(self, targets: Tensor) -> Tensor:
        return targets + BIAS


def _units(schema: Schema) -> Tensor:
    """Give the targets' centres, and their scales."""
    scalings = [column.scaling or Scaling() for column in schema.targets]
    return torch.tensor([[each.centre for each in scalings], [each.scale for each in scalings]], dtype=torch.float64)
