"""A Flower strategy and its arrays, in FedUnlearn's terms."""

from collections.abc import Callable
from typing import Any

import torch
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as flower
from torch import Tensor

from fedunlearn.core import state_dicts
from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.errors import Refused

# By the class whose `aggregate_train` a strategy uses. FedProx is FedAvg here: its clients do the rest.
RULES: dict[type, Callable[[Any], dict[str, Any]]] = {
    flower.FedAvg: lambda s: {"strategy": "fedavg"},
    flower.FedMedian: lambda s: {"strategy": "fedmedian"},
    flower.FedTrimmedAvg: lambda s: {"strategy": "fedtrimmedavg", "server.trim": s.beta},
    flower.FedAvgM: lambda s: {
        "strategy": "fedavgm", "server.lr": s.server_learning_rate, "server.momentum": s.server_momentum,
    },
    flower.FedAdam: lambda s: {
        "strategy": "fedadam", "server.lr": s.eta, "server.momentum": s.beta_1, "server.beta2": s.beta_2,
        "server.tau": s.tau,
    },
}  # fmt: skip


def settings_of(strategy: flower.Strategy) -> dict[str, Any]:
    owner = next(kind for kind in type(strategy).__mro__ if "aggregate_train" in vars(kind))
    if owner not in RULES or not isinstance(strategy, flower.FedAvg):
        raise Refused(
            f"{owner.__name__}.aggregate_train cannot be run again over the round log, so nothing could be forgotten. "
            f"Use the aggregation of {', '.join(kind.__name__ for kind in RULES)} or FedProx; "
            "a subclass may override anything else."
        )
    return RULES[owner](strategy) | {"fraction": strategy.fraction_train}


def layout_of(arrays: ArrayRecord) -> Layout:
    """With no model to look at, statistics are known by PyTorch's names for them, and by being integers."""
    specs = [TensorSpec(names=[name], shape=array.shape, dtype=array.dtype) for name, array in arrays.items()]
    statistics = [s for s in specs if "float" not in s.dtype or s.names[0].endswith(("running_mean", "running_var"))]
    weights = [spec for spec in specs if spec not in statistics]
    return Layout(weights=weights, statistics=statistics, frozen_sha256=state_dicts.sha256({}))


def to_flat(arrays: ArrayRecord, layout: Layout) -> Tensor:
    """Raises ValueError where the arrays are not the model's."""
    shapes = {spec.names[0]: spec.shape for spec in layout.spans}
    if wrong := shapes.items() ^ {(name, tuple(array.shape)) for name, array in arrays.items()}:
        raise ValueError(f"{min(wrong)[0]} is missing, unknown or of the wrong shape")
    return state_dicts.to_vector({name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}, layout)


def to_arrays(flat: Tensor, layout: Layout, order: list[str]) -> ArrayRecord:
    """Apps that read arrays by position need them in their own order."""
    tensors = state_dicts.from_vector(flat, layout)
    return ArrayRecord({name: Array(tensors[name]) for name in order})
