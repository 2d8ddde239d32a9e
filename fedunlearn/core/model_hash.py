"""A model's hash. It covers names, types, shapes and values, and nothing else, so equal models give equal hashes."""

import hashlib
from collections.abc import Buffer, Iterable, Sequence


def sha256(tensors: Iterable[tuple[str, str, Sequence[int], Buffer]]) -> str:
    """Hash each tensor's name, type, shape and bytes. They must come in the order of their names."""
    digest = hashlib.sha256()
    for name, dtype, shape, values in tensors:
        digest.update(f"{name}\0torch.{dtype}\0{tuple(shape)}\0".encode())
        digest.update(values)
    return digest.hexdigest()
