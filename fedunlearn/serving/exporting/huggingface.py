"""The Hugging Face part of a model, saved as `from_pretrained` opens it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedunlearn.core import state_dicts
from fedunlearn.core.schema import Schema
from fedunlearn.models.tuning import merged
from fedunlearn.standalone import hub

CONFIGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json")


def save(folder: Path, module: nn.Module, name: str, schema: Schema) -> int:
    """Save the pretrained models inside `module`, which is changed, and count those that differ.

    The first goes into `folder` itself. The members of an ensemble that was tuned each have their own, and the others
    go into `member-2`, `member-3`, and so on.
    """
    with hub.loading(name) as transformers:
        bodies = [merged(body) for body in _outermost(module, transformers.PreTrainedModel)]
        distinct = {state_dicts.sha256(body.state_dict()): body for body in bodies}
        for number, body in enumerate(distinct.values(), 1):
            _whole(transformers, name, body).save_pretrained(folder / f"member-{number}" if number > 1 else folder)
        if bodies[0].main_input_name != "pixel_values":
            hub.tokenizer(name).save_pretrained(folder)
        elif schema.processor:
            hub.image_processor(name).save_pretrained(folder)
    for path in (path for config in CONFIGS for path in folder.rglob(config)):
        path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=_without_paths), indent=2))
    return len(distinct)


def _outermost(module: nn.Module, kind: type) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if isinstance(child, kind) else _outermost(child, kind)


def _whole(transformers: Any, name: str, body: Any) -> Any:
    """Put an encoder back beside its decoder, if it had one, as `from_pretrained` builds both."""
    if not transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder:
        return body
    whole = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    whole.get_encoder().load_state_dict(body.state_dict())
    return whole


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries in which `transformers` notes where it read files from."""
    places = [key for key in config if key.endswith(("name_or_path", "_file", "_dir"))]
    return {key: value for key, value in config.items() if key not in places or not Path(str(value)).is_absolute()}
