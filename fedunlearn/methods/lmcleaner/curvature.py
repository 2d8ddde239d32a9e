"""Curvature from data: `v -> (H + λI) v` over flat vectors, in four modes.

| mode | `H` | cost |
|---|---|---|
| `ggn` | the Hessian with the model linearised at its output | a double backward pass a product |
| `exact` | the Hessian | the same |
| `diag` | an unbiased, non-negative estimate of the diagonal of `ggn` | `probes` backward passes, once |
| `low_rank` | `ggn` on a Krylov space of `rank` directions | `rank` products, once |
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedunlearn.core.tensors import flatten, unflatten
from fedunlearn.errors import Refused, suggest
from fedunlearn.methods.lmcleaner.propagation import Response

Mode = Literal["ggn", "diag", "low_rank", "exact"]
MODES: tuple[Mode, ...] = get_args(Mode)

_SQUARE_ROOT_RANK = 16


class _Scope(nn.Module):
    """Lets `functional_call` swap a model's tensors around any work, not only around its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()


@dataclass(frozen=True)
class Objective:
    """The value of `loss(model)` on one batch, as a function of the flat vector of the parameters in `names`.

    The model is left as it was, and is run in the mode that it is in. `fixed` stands in for its other
    tensors by name, and BatchNorm updates any statistics given there in place.
    """

    model: nn.Module
    names: Sequence[str]
    loss: Callable[[nn.Module], Tensor]
    fixed: Mapping[str, Tensor] = field(default_factory=dict)

    def value(self, theta: Tensor) -> Tensor:
        with torch.no_grad():
            return _Graph(self, theta).loss

    def gradient(self, theta: Tensor) -> Tensor:
        with torch.enable_grad():
            graph = _Graph(self, theta)
            return graph.pull([graph.loss], graph.leaves)


class _Graph:
    """One forward pass at `theta`, kept so that it can be differentiated many times."""

    def __init__(self, objective: Objective, theta: Tensor) -> None:
        model, names = objective.model, objective.names
        originals = [model.get_parameter(name) for name in names]
        pieces = unflatten(theta.detach(), [original.shape for original in originals])
        # Kernels round by alignment and strides, so only a copy laid out like the original gives its bits.
        self.leaves = [
            torch.empty_like(original, dtype=theta.dtype, device=theta.device).copy_(piece).requires_grad_()
            for original, piece in zip(originals, pieces, strict=True)
        ]
        tensors = {name: buffer.clone() for name, buffer in model.named_buffers()}
        tensors |= {**objective.fixed, **dict(zip(names, self.leaves, strict=True))}
        self._scope = _Scope(model)
        self._tensors = {f"model.{name}": tensor for name, tensor in tensors.items()}
        self.outputs: list[Tensor] = []
        with model.register_forward_hook(lambda _, __, output, found=self.outputs: found.extend(_main(output))):
            self.loss = self._within(lambda: objective.loss(model))

    def _within[T](self, work: Callable[[], T]) -> T:
        result: T = torch.func.functional_call(self._scope, self._tensors, (work,))
        return result

    def pull(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor] | None = None,
        *,
        differentiable: bool = False,
    ) -> Tensor:
        """Compute the flat vector-Jacobian product. Activation checkpoints rerun the model, so it too is in scope."""
        if not any(output.requires_grad for output in outputs):
            return torch.zeros_like(flatten(inputs))
        grad = partial(torch.autograd.grad, retain_graph=True, create_graph=differentiable, materialize_grads=True)
        return flatten(self._within(lambda: grad(outputs, inputs, weights)))

    def hessian(self, scalar: Tensor, inputs: Sequence[Tensor]) -> Response:
        gradient = self.pull([scalar], inputs, differentiable=True)
        return lambda v: self.pull([gradient], inputs, [v])

    def predictions(self) -> list[Tensor]:
        if not self.outputs:
            raise Refused(
                "Gauss-Newton curvature needs the model's predictions, but the loss never called "
                '`model(...)`, or got back no tensor. Call the model itself, or use the mode "exact".'
            )
        return self.outputs

    def gauss_newton(self) -> Response:
        """Make the product with `Jᵀ (∇²_z L) J`. As `∇²L` is that plus `Σ (∇_z L) ∇²z`, take `⟨∇_z L, z⟩` from `L`.

        A penalty that the loss puts on the weights themselves keeps its own Hessian.
        """
        scalar = self.loss
        for z in reversed(self.predictions()):
            scalar = scalar - self.pull([scalar], [z]) @ z.reshape(-1)
        return self.hessian(scalar, self.leaves)

    def diagonal(self, probes: int, generator: torch.Generator) -> Tensor:
        """Estimate `E[(Jᵀ S r)²]` for `S² = ∇²_z L` and random signs `r`. Hutchinson's `r ⊙ H r` can be negative."""
        outputs = self.predictions()
        outer, like = self.hessian(self.loss, outputs), flatten(outputs).detach()
        total = torch.zeros_like(flatten(self.leaves))
        for _ in range(probes):
            signs = _signs(like, generator)
            values, vectors = _lanczos(outer, signs, _SQUARE_ROOT_RANK)
            root = (values.clamp(min=0).sqrt() * (vectors @ signs)) @ vectors
            total += self.pull(outputs, self.leaves, unflatten(root, [z.shape for z in outputs])) ** 2
        return total / probes


def _main(output: Any) -> list[Tensor]:
    """Find the predictions in a model's output: its `logits`, or else its first tensor that is not a scalar."""
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    items = output if isinstance(output, list | tuple) else [output]
    return [item for item in items if isinstance(item, Tensor) and item.ndim and item.requires_grad][:1]


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator).to(like) * 2 - 1


def _lanczos(product: Response, start: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Find the eigenvalues and eigenvectors (as rows) of a symmetric operator on the Krylov space of `start`."""
    basis = start.new_zeros(min(rank, len(start)), len(start))
    projected = start.new_zeros(len(basis), len(basis))
    basis[0] = start / start.norm()
    for i in range(len(basis)):
        known, image = basis[: i + 1], product(basis[i])
        projected[i, : i + 1] = known @ image
        rest = image - projected[i, : i + 1] @ known
        rest -= (known @ rest) @ known  # once is not enough to stay orthogonal in floating point
        if i + 1 == len(basis) or not rest.norm() > 100 * torch.finfo(rest.dtype).eps * projected.norm():
            break
        basis[i + 1] = rest / rest.norm()
    values, vectors = torch.linalg.eigh(projected)
    return values, vectors.T @ basis


@dataclass(frozen=True)
class Curvature:
    """A way to approximate `H`, with the damping `λ`.

    Half the squared output of `w·x` at `x = (1, 2)` has the Hessian `x xᵀ`:

    >>> x = torch.tensor([[1.0, 2.0]])
    >>> objective = Objective(nn.Linear(2, 1, bias=False), ["weight"], lambda f: f(x).square().sum() / 2)
    >>> Curvature("ggn", damping=0.5).at(objective, torch.zeros(2))(torch.tensor([1.0, 0.0]))
    tensor([1.5000, 2.0000])
    """

    mode: Mode = "ggn"
    damping: float = 0.0
    rank: int = 16
    probes: int = 8

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise Refused(
                f'There is no curvature mode "{self.mode}".{suggest(str(self.mode), MODES)} '
                f"The modes are {', '.join(MODES)}."
            )
        if not 0 <= self.damping < math.inf:
            raise Refused(f"The damping must be a finite number, 0 or more, not {self.damping}.")
        if min(self.rank, self.probes) < 1:
            raise Refused(f"The rank and the probes must be 1 or more, not {self.rank} and {self.probes}.")

    def at(self, objective: Objective, theta: Tensor, *, start: Tensor | None = None, seed: int = 0) -> Response:
        """Make the linear map `v -> (H + λI) v` at `theta`. The global random state is used only by the model.

        `low_rank` is exact along `start`, so give it the vector that is about to be multiplied.
        """
        # The fused kernels for attention and recurrent layers have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            product = self._product(_Graph(objective, theta), theta, start, torch.Generator().manual_seed(seed))
        return lambda v: product(v) + self.damping * v

    def _product(self, graph: _Graph, theta: Tensor, start: Tensor | None, generator: torch.Generator) -> Response:
        match self.mode:
            case "exact":
                return graph.hessian(graph.loss, graph.leaves)
            case "ggn":
                return graph.gauss_newton()
            case "diag":
                return graph.diagonal(self.probes, generator).mul
            case "low_rank":
                if start is None or not start.norm() > 0:
                    start = _signs(theta, generator)
                values, vectors = _lanczos(graph.gauss_newton(), start, self.rank)
                return lambda v: (values * (vectors @ v)) @ vectors
