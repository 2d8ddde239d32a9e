"""How older runs prepared images for a Hugging Face encoder. Their weights fit no other way, so they go on with it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.schema import Schema
from fedunlearn.models.cnn import Images
from fedunlearn.standalone import hub


def prepare(encoder: nn.Module, name: str, schema: Schema) -> None:
    """Make an encoder stretch and normalise its own input."""
    with hub.loading(name) as transformers:
        config = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    size = config.get("crop_size") or config.get("size") or 224
    mean, spread = (torch.tensor(config.get(key, [0.5] * 3)).view(-1, 1, 1) for key in ("image_mean", "image_std"))
    if schema.encoder_version > 1:  # the config is for pixels from 0 to 255, and ours go from 0 to 1
        if not config.get("do_normalize", True):
            mean, spread = torch.zeros_like(mean), torch.ones_like(spread)
        scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        mean, spread = mean / scale, spread / scale
    encoder.register_buffer("mean", mean)
    encoder.register_buffer("spread", spread)
    side = size if isinstance(size, int) else min(side for side in size.values() if side)
    encoder.register_forward_pre_hook(partial(_prepared, Images(schema.shape), side))


def _prepared(images: Images, side: int, encoder: Any, inputs: tuple[Tensor]) -> Any:
    return (F.interpolate(images(inputs[0]), (side, side), mode="bilinear") - encoder.mean) / encoder.spread
