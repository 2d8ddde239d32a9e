"""U-LiRA: a membership attack tuned to each row and to the method, from shadow runs. It is slow."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from fedunlearn.core import seeding
from fedunlearn.core.rows import Rows
from fedunlearn.evaluation.attacks import fits, likelihood_ratios, membership
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.run import Run
from fedunlearn.storage.request import Target


def ulira(
    retrainer: Retrainer,
    client: str,
    rows: Rows,
    shadows: int,
    methods: Sequence[str],
    forget: Callable[[Run, str], object],
) -> dict[str, float]:
    """Measure each method's AUC. Each pair of shadow runs splits the client's rows in half, and trains on one each."""
    seed = retrainer.folder.settings.seed
    halves = [seeding.order(rows.keys, seed, "shadow", pair) < len(rows) // 2 for pair in range(shadows // 2)]
    member = np.stack([side for half in halves for side in (half, ~half)])
    seen: dict[str, list[torch.Tensor]] = {method: [] for method in methods}
    for number, inside in enumerate(member):
        with tempfile.TemporaryDirectory() as scratch:
            left_out = Target(clients=[client], samples=rows.ids[~inside].tolist())
            folder = retrainer.create(Path(scratch, "run"), [left_out], {"order-seed": number + 1})
            retrainer.run(folder)
            for position, method in enumerate(methods):
                copy = Run(shutil.copytree(folder.path, Path(scratch, str(position))))
                forget(copy, method)
                seen[method].append(fits(copy.folder.config.task, copy.model(), rows))
    truth = torch.from_numpy(member)
    ratios = {method: likelihood_ratios(torch.stack(values), truth) for method, values in seen.items()}
    return {method: membership(values[truth], values[~truth])[0] for method, values in ratios.items()}
