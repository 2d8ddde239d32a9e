"""Record ids and subjects' ids as keyed hashes, which is how they are stored and sent."""

import hashlib
import re
import secrets
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np

from fedunlearn.core import seeding
from fedunlearn.core.schema import plain

IdKind = Literal["record", "subject"]
HASH = re.compile(r"(record|subject):[0-9a-f]{32}")
WHOLE_NUMBER = re.compile(r"([0-9]+)(?:\.0)?")
INVISIBLE = re.compile(r"[\0\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
"""What fixed-width exports pad an id with, and what copying it from a page or an email can bring along."""


def new_key() -> str:
    return secrets.token_hex(32)


def is_hash(name: str, kind: IdKind) -> bool:
    return name.startswith(kind) and bool(HASH.fullmatch(name))


def of_keys(keys: seeding.Keys, kind: IdKind, key: str) -> list[str]:
    """Hash ids that are known by `seeding.keys_for` alone, as those of rows that have left their file are."""
    secret, person, data = bytes.fromhex(key), kind.encode(), keys.astype("<u8").tobytes()
    digests = (
        hashlib.blake2b(data[start : start + 8], key=secret, person=person, digest_size=16).hexdigest()
        for start in range(0, len(data), 8)
    )
    return [f"{kind}:{digest}" for digest in digests]


def hashed(ids: Iterable[str], kind: IdKind, key: str) -> list[str]:
    """Hash ids under a key. One that is a hash already stays as it is.

    >>> once = hashed(["P-17"], "subject", "ab" * 32)
    >>> once == hashed(once, "subject", "ab" * 32) != hashed(["P-17"], "subject", "cd" * 32)
    True
    """
    ids = list(ids)
    hashes = of_keys(seeding.keys_for(ids), kind, key)
    return [name if is_hash(name, kind) else digest for name, digest in zip(ids, hashes, strict=True)]


def prefixes(hashes: Iterable[str]) -> seeding.Keys:
    """Take the first 64 bits of each hash, for keeping many in an array."""
    return np.array([int(name[-32:-16], 16) for name in hashes], np.uint64)


def spelling(subject: str, exact: bool) -> str:
    """Spell a subject's id in one way. Unless it is `exact`, that undoes what spreadsheets and typists change.

    >>> spelling(" P-17", False), spelling("0042", False), spelling("42.0", False), spelling("0042 ", True)
    ('p-17', '42', '42', '0042')
    >>> spelling("\\u200eP-17\\0", False)
    'p-17'
    """
    if is_hash(subject, "subject"):
        return subject
    if exact:
        return unicodedata.normalize("NFC", subject.strip())
    number = WHOLE_NUMBER.fullmatch(folded := plain(INVISIBLE.sub("", subject)))
    return number[1].lstrip("0") or "0" if number else folded
