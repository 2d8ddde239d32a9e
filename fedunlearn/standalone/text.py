"""Text as token ids: hashed words, so that no vocabulary is pooled, or a pretrained model's own tokens."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import hub
from .schema import WORDS, Tokenizing

RESERVED = 2
"""No word hashes to 0, which pads, or to 1, which the backdoor scenario stamps."""
MIN_TOKENS, MAX_TOKENS = 16, 256
UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}])"
"""Scripts without spaces, and emoji, count a character as a word."""
BATCH = 16_384


def joined(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    texts = [column.cast(pa.large_string()).fill_null("") for column in columns]
    return pc.binary_join_element_wise(*texts, pa.scalar(" ", pa.large_string())).combine_chunks()


def word_counts(texts: pa.Array) -> NDArray[Any]:
    return np.bincount(_words(texts)[0], minlength=len(texts))


def length_for(texts: pa.Array) -> int:
    """Choose a power of two that holds nine texts in ten."""
    typical = np.quantile(word_counts(texts), 0.9, method="lower")
    return min(MAX_TOKENS, 1 << math.ceil(math.log2(max(typical, MIN_TOKENS))))


def encode(texts: pa.Array, tokens: Tokenizing, length: int) -> NDArray[np.int64]:
    ids = np.empty((len(texts), length), np.int64)
    for start in range(0, len(texts), BATCH):
        batch = texts[start : start + BATCH]
        ids[start : start + BATCH] = (
            hub.token_ids(tokens.tokenizer, batch.to_pylist(), length) if tokens.tokenizer else _hashed(batch, length)
        )
    return ids


def _hashed(texts: pa.Array, length: int) -> NDArray[np.int64]:
    rows, words = _words(texts)
    coded = words.dictionary_encode()
    hashes = np.array([zlib.crc32(word.encode()) for word in coded.dictionary.to_pylist()], np.int64)
    places = np.arange(len(rows)) - np.searchsorted(rows, np.arange(len(texts)))[rows]
    kept, ids = places < length, np.zeros((len(texts), length), np.int64)
    ids[rows[kept], places[kept]] = (RESERVED + hashes % (WORDS - RESERVED))[coded.indices.to_numpy()[kept]]
    return ids


def _words(texts: pa.Array) -> tuple[NDArray[Any], pa.Array]:
    """List every word in lower case, and the row that it is in."""
    spaced = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), UNSPACED, r" \1 ")
    lists = pc.split_pattern_regex(spaced, r"[^\pL\pN\pM\p{So}]+")
    words = lists.flatten()
    real = pc.not_equal(words, "")
    return pc.list_parent_indices(lists).filter(real).to_numpy(), words.filter(real)
