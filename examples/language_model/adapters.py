"""Low-rank adapters (LoRA) for a GPT-2 model, and its weights as they would be shipped in 8 bits."""

import copy

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


class Adapter(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base = base
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def add_adapters(model, rank, blocks):
    """Freeze the model, and adapt the feed-forward layers of its last blocks."""
    model.requires_grad_(False)
    for block in model.transformer.h[-blocks:]:
        block.mlp.c_fc, block.mlp.c_proj = Adapter(block.mlp.c_fc, rank), Adapter(block.mlp.c_proj, rank)


@torch.no_grad()
def quantised(model):
    """A copy with the adapters merged in, and each block's matrices rounded to 8 bits, a scale per output."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, Adapter):
            module.base.weight += module.down @ module.up
            module.up.zero_()
    for module in model.modules():
        if isinstance(module, Conv1D):
            scale = module.weight.abs().amax(0) / 127
            module.weight.copy_((module.weight / scale).round() * scale)
    return model
