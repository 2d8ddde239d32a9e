"""Choosing which parts of a pretrained model train: none, low-rank adapters, its last layers, or all."""

import warnings
from typing import Any

from torch import nn

from fedunlearn.errors import Refused
from fedunlearn.settings.model import Model

QUERIES_AND_VALUES = ("query", "value", "q_lin", "v_lin", "q_proj", "v_proj", "q", "v", "c_attn", "qkv")
"""Attention's query and value projections, as the common architectures name them."""


def choose(body: nn.Module, settings: Model, every_layer: bool = False) -> None:
    """Freeze all that is not to train. With `every_layer`, adapters go on all the linear layers but the last."""
    body.requires_grad_(settings.tune == "all")
    if settings.tune == "adapters":
        _add_adapters(body, settings, every_layer)
    if settings.tune == "layers":
        stacks = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
        stack = max(stacks, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())
        if settings.layers > len(stack):
            raise Refused(f'model.layers is {settings.layers}, but "{settings.pretrained}" has {len(stack)} layers.')
        for layer in list(stack)[-settings.layers :]:
            layer.requires_grad_(True)


def adapters(model: nn.Module) -> dict[str, Any]:
    """Find peft's layers, by name, those of an earlier run too."""
    layers = {name: getattr(module, "peft_layer", module) for name, module in model.named_modules()}
    return {name: layer for name, layer in layers.items() if hasattr(layer, "lora_A")}


def merged(body: nn.Module) -> nn.Module:
    """Fold any adapters into the layers that they adapt, in place. The model is then of its own architecture again."""
    for name, layer in adapters(body).items():
        layer.merge()
        body.set_submodule(name, layer.get_base_layer())
    vars(body).pop("peft_config", None)
    return body


def _add_adapters(body: nn.Module, settings: Model, every_layer: bool) -> None:
    """Add LoRA (Hu et al., 2021): beside each frozen layer, a low-rank one that starts at zero."""
    try:
        import peft
    except ImportError:
        raise Refused('adapters need the huggingface extra: `pip install ".[huggingface]"` in a clone.') from None
    attention = [name for name, _ in body.named_modules() if name.rpartition(".")[2] in QUERIES_AND_VALUES]
    if not (targets := "all-linear" if every_layer else attention):
        raise Refused(
            f'"{settings.pretrained}" has no attention layers to adapt. Set model.tune to "head" or "layers".'
        )
    # peft's own start draws each matrix twice. Drawn once, a seed gives the start that it has in stored runs.
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules=targets, init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):  # that it has noticed GPT-2's transposed weights
        peft.inject_adapter_in_model(config, body)
    for layer in adapters(body).values():
        nn.init.zeros_(layer.lora_B["default"].weight)
