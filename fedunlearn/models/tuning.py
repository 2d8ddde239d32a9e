"""Choosing which parts of a pretrained encoder train: none, low-rank adapters, its last layers, or all."""

from torch import Tensor, nn

from fedunlearn.errors import Refused
from fedunlearn.settings.model import Model

ADAPTED = ("query", "value", "q_lin", "v_lin", "q_proj", "v_proj", "q", "v", "c_attn", "qkv")
"""Attention's query and value projections, as the common architectures name them."""


class Adapted(nn.Module):
    """LoRA (Hu et al., 2021): a frozen layer plus a low-rank one that starts at zero."""

    def __init__(self, frozen: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.frozen(x) + self.up(self.down(x))
        return total


def choose(encoder: nn.Module, settings: Model) -> None:
    encoder.requires_grad_(settings.tune == "all")
    if settings.tune == "adapters":
        _adapt(encoder, settings)
    if settings.tune == "layers":
        stacks = [module for module in encoder.modules() if isinstance(module, nn.ModuleList)]
        stack = max(stacks, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())
        if settings.layers > len(stack):
            raise Refused(f'model.layers is {settings.layers}, but "{settings.pretrained}" has {len(stack)} layers.')
        for layer in list(stack)[-settings.layers :]:
            layer.requires_grad_(True)


def _adapt(encoder: nn.Module, settings: Model) -> None:
    targets = [(name, layer) for name, layer in encoder.named_modules() if name.rpartition(".")[2] in ADAPTED]
    if not targets:
        raise Refused(
            f'"{settings.pretrained}" has no attention layers to adapt. Set model.tune to "head" or "layers".'
        )
    for name, layer in targets:
        rows, columns = layer.get_parameter("weight").shape
        inputs, outputs = (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)  # GPT-2's is transposed
        encoder.set_submodule(name, Adapted(layer, inputs, outputs, settings.rank))
