"""A Hugging Face text or image encoder under a new classifier. What does not train is never sent or logged."""

import hashlib
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core import seeding, state_dicts
from fedunlearn.core.schema import Schema
from fedunlearn.core.tensors import seeded
from fedunlearn.data.encoding import example
from fedunlearn.errors import Refused
from fedunlearn.models import adapters_version_3, pixels_version_2, tuning
from fedunlearn.models.causal import causal
from fedunlearn.settings.model import Model
from fedunlearn.standalone import hub

MAX_CACHED_ROWS = 250_000
LENGTH = 6.0
"""The norm of the classifier's input, whatever the encoder's width. The default learning rate suits it."""

_feature_cache: dict[bytes, Tensor] = {}


class TextEncoder(nn.Module):
    def __init__(self, name: str, body: Any, schema: Schema) -> None:
        super().__init__()
        if schema.kind != "integer" or len(schema.shape) != 1:
            raise Refused(f'"{name}" reads text, but the data is {schema.kind} rows of shape {schema.shape}.')
        if schema.shape[0] > (longest := getattr(body.config, "max_position_embeddings", schema.shape[0])):
            raise Refused(f'"{name}" reads at most {longest} tokens, not {schema.shape[0]}. Lower data.shape.')
        self.body = body.get_encoder() if body.config.is_encoder_decoder else body
        self.padding = hub.tokenizer(name).pad_token_id

    def forward(self, ids: Tensor) -> Tensor:
        real = ids != self.padding
        real[:, 0] = True  # an empty text must attend to something
        if not torch.compiler.is_exporting():
            used = int(real.any(0).nonzero().max()) + 1
            ids, real = ids[:, :used], real[:, :used]
        hidden: Tensor = self.body(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return torch.div((hidden * real[..., None]).sum(1), real.sum(1, keepdim=True))


class ImageEncoder(nn.Module):
    """Takes the pixel values that the model's own processor gives."""

    def __init__(self, name: str, body: Any, schema: Schema) -> None:
        super().__init__()
        if len(schema.shape) not in (2, 3):
            raise Refused(f'"{name}" reads images, but the data is {schema.kind} rows of shape {schema.shape}.')
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        hidden: Tensor = self.body(pixel_values=x).last_hidden_state
        return hidden.mean((2, 3) if hidden.dim() == 4 else 1)


class Pretrained(nn.Module):
    def __init__(self, encoder: nn.Module, x: Tensor, classes: int) -> None:
        super().__init__()
        self.encoder = encoder.eval()
        with torch.no_grad():
            self.classifier = nn.Linear(encoder(x).shape[1], classes)
        self._tuned, self._fingerprint = any(p.requires_grad for p in encoder.parameters()), b""
        self.register_load_state_dict_post_hook(_reset_fingerprint)

    def train(self, mode: bool = True) -> Pretrained:
        """Set the mode, except in the encoder, which keeps its pretrained statistics and drops nothing out."""
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        live = self._tuned or x.requires_grad or torch.compiler.is_exporting()
        features = self.encoder(x) if live or not len(x) else self._cached_features(x)
        logits: Tensor = self.classifier(LENGTH * F.normalize(features))
        return logits

    @torch.no_grad()
    def _cached_features(self, x: Tensor) -> Tensor:
        """Encode each row once in a process, and alone, as a batch would change the rounding. The encoder is frozen."""
        if not self._fingerprint:
            self._fingerprint = state_dicts.sha256(self.encoder.state_dict()).encode()
        conditions = self._fingerprint + f"{x.device} {torch.get_num_threads()} {tuple(x.shape[1:])}".encode()
        found = []
        for number, row in enumerate(x.cpu().numpy()):
            key = hashlib.sha256(conditions + row.tobytes()).digest()
            found.append(_feature_cache[key] if key in _feature_cache else self.encoder(x[number : number + 1])[0])
            if len(_feature_cache) < MAX_CACHED_ROWS:
                _feature_cache[key] = found[-1]
        return torch.stack(found)


def _reset_fingerprint(model: Pretrained, _: object) -> None:
    model._fingerprint = b""


@torch.no_grad()
def _init_missing_weights(body: Any, missing: Collection[str]) -> None:
    """Draw again the random weights that a checkpoint lacks. Torch's normal samples differ between processors."""
    for name, weight in body.named_parameters():
        if name in missing and weight.min() != weight.max():
            width = math.sqrt(3) * getattr(body.config, "initializer_range", 0.02)
            weight.copy_(torch.from_numpy(seeding.generator("missing", name).uniform(-width, width, weight.shape)))


def pretrained(settings: Model, schema: Schema) -> Callable[[], nn.Module]:
    """Load the encoder, and return a function that adds the parts that train."""
    if schema.generates:
        return causal(settings, schema)
    name = settings.pretrained
    with hub.loading(name) as transformers, seeded(0):  # the seed is for any weights that the checkpoint lacks
        body, found = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if schema.encoder_version > 1:
        _init_missing_weights(body, found["missing_keys"])
    encoder = (ImageEncoder if body.main_input_name == "pixel_values" else TextEncoder)(name, body, schema)
    if schema.encoder_version < 3 and isinstance(encoder, ImageEncoder):
        pixels_version_2.prepare(encoder, name, schema)

    def make() -> nn.Module:
        tuning.choose(encoder.body, settings)
        if schema.encoder_version < 4:
            adapters_version_3.rename(encoder.body)
        if isinstance(pooler := getattr(body, "pooler", None), nn.Module):
            pooler.requires_grad_(False)  # its output is not used
        try:
            return Pretrained(encoder, example(schema), schema.outputs)
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError) as error:
            raise Refused(f'"{name}" cannot encode rows of shape {schema.shape}: {error}') from error

    return make
