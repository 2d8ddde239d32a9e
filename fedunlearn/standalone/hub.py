"""Hugging Face's models, tokenizers and image processors. `transformers` is an optional extra, and slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .errors import Refused


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Yield `transformers`, and refuse whatever it fails to load."""
    try:
        import transformers
    except ImportError:
        raise Refused(f'"{name}" needs the huggingface extra: `pip install ".[huggingface]"` in a clone.') from None
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()  # or it lists the pretraining head's weights, which are not wanted
    log.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise Refused(f'cannot load the Hugging Face model "{name}": {error}') from error
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


@cache
def tokenizer(name: str) -> Any:
    with loading(name) as transformers:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, padding_side="right")
    loaded.pad_token = loaded.pad_token or loaded.eos_token  # GPT-2 has none of its own
    return loaded


@cache
def image_processor(name: str) -> Any:
    """Load a model's image processor. Pillow's backend is asked for, as torchvision's resizes to other values."""
    with loading(name) as transformers:
        try:
            return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
        except (OSError, ValueError, ImportError) as error:
            raise Refused(f'the data is images, but no image processor can be loaded for "{name}": {error}') from error


def token_ids(name: str, texts: list[str], length: int) -> Any:
    """Tokenize texts to one length. A text that spells out a special token, such as `[PAD]`, stays text."""
    options = {"truncation": True, "padding": "max_length", "max_length": length, "split_special_tokens": True}
    return tokenizer(name)(texts, return_tensors="np", **options)["input_ids"]
