"""The processes that train one model. Every method is a collective under DDP and FSDP."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fedunlearn.core.tensors import flatten, unflatten
from fedunlearn.errors import Refused


class Ranks:
    """One process. A rank's *part* of a flat vector is the whole of it, unless the model is sharded."""

    rank, size = 0, 1
    gradient_writes = 0
    """How often the wrapper itself writes to a gradient after the backward pass has made it."""

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def union[T](self, items: set[T]) -> set[T]:
        return set().union(*self.gather(items))

    def any(self, flag: bool) -> bool:
        return flag

    def connected(self) -> bool:
        """Say whether collectives can still be called. This is not one itself."""
        return True

    def barrier(self) -> None:
        pass

    def mean(self, whole: Tensor) -> Tensor:
        """Return this rank's part of the mean of the ranks' whole vectors."""
        return whole

    def total_norm(self, norm: Tensor) -> Tensor:
        return norm

    def whole(self, part: Tensor) -> Tensor:
        return part

    def part(self, whole: Tensor) -> Tensor:
        return whole

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's storage of one of the model's or the optimiser's tensors."""
        return tensor

    def full(self, tensor: Tensor) -> Tensor:
        return tensor

    def release(self) -> None:
        """Drop any copies of the weights that would outlive a change to them."""

    def dot(self, a: Tensor, b: Tensor) -> float:
        return (a @ b).item()

    def norm(self, part: Tensor) -> float:
        return self.total_norm(part.norm()).item()


class Replicated(Ranks):
    """The ranks of `DistributedDataParallel`, which have the same weights everywhere, and different batches."""

    gradient_writes = 1

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device, self.rank, self.size = group, device, group.rank(), group.size()

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self._sum(torch.tensor(int(flag), device=self._device)))

    def connected(self) -> bool:
        return dist.is_initialized()

    def barrier(self) -> None:
        dist.barrier(self._group)

    def mean(self, whole: Tensor) -> Tensor:
        return self.part(self._sum(whole / self.size))

    def _sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._group)
        return tensor


class Sharded(Replicated):
    """The ranks of `fully_shard`, each of which holds, logs and corrects a slice of every parameter."""

    gradient_writes = 0

    def __init__(self, model: nn.Module, parameters: Sequence[Any]) -> None:
        mesh = getattr(parameters[0], "device_mesh", None)
        if mesh is None or mesh.ndim != 1 or any(getattr(p, "device_mesh", None) != mesh for p in parameters):
            raise Refused("LMCleaner needs every trained parameter sharded over the same one-dimensional mesh.")
        super().__init__(mesh.get_group(), parameters[0].device)
        self._model, self._parameters = model, parameters

    def dot(self, a: Tensor, b: Tensor) -> float:
        return self._sum(a @ b).item()

    def total_norm(self, norm: Tensor) -> Tensor:
        return self._sum(norm.square()).sqrt()

    def whole(self, part: Tensor) -> Tensor:
        pieces = unflatten(part, [self.local(p).shape for p in self._parameters])
        return flatten(
            type(p).from_local(piece, p.device_mesh, p.placements, shape=p.shape, stride=p.stride()).full_tensor()
            for p, piece in zip(self._parameters, pieces, strict=True)
        )

    def part(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor  # slow to import, and only needed here

        pieces = unflatten(whole, [p.shape for p in self._parameters])
        return flatten(
            distribute_tensor(piece, p.device_mesh, p.placements, src_data_rank=None).to_local()
            for p, piece in zip(self._parameters, pieces, strict=True)
        )

    def local(self, tensor: Any) -> Tensor:
        result: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
        return result

    def full(self, tensor: Any) -> Tensor:
        result: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
        return result

    def release(self) -> None:
        for module in self._model.modules():
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def ranks_of(model: nn.Module, parameters: Sequence[Tensor]) -> Ranks:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise Refused("LMCleaner does not support FullyShardedDataParallel. Shard with `fully_shard` instead.")
    if any(map(is_sharded, parameters)):
        return Sharded(model, parameters)
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return Replicated(module.process_group, parameters[0].device)
    return Ranks()
