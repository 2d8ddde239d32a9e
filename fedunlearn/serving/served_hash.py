"""Hashing the served model anew, from its files."""

from contextlib import suppress

from safetensors.numpy import load_file

from fedunlearn.core import model_hash
from fedunlearn.storage.folder import RunFolder

PLAIN_KINDS = {"run", "description", "frozen", "checkpoint", "updates", "update-part", "dropped", "corrections"}
"""A run that has only such artefacts serves its last checkpoint as it is."""


def served_sha256(folder: RunFolder) -> str:
    """Hash a plain checkpoint with NumPy, as importing torch would take longer than all the rest of `verify`."""
    store, layout = folder.store, folder.config.layout
    kinds = [artefact.kind for artefact in store.all()]
    frozen, last = store.get("frozen", 0), store.get("checkpoint", kinds.count("updates"))
    if frozen and last and PLAIN_KINDS.issuperset(kinds) and not folder.manifest.wrapped:
        with suppress(TypeError):  # NumPy lacks some of torch's types
            flat, arrays = load_file(store.checked_path(last))["weights"], load_file(store.checked_path(frozen))
            for name, spec in layout.by_name.items():
                arrays[name] = flat[layout.spans[spec]].reshape(spec.shape).astype(spec.dtype, copy=False)
            return model_hash.sha256(
                (name, a.dtype.name, a.shape, a.ravel().data) for name, a in sorted(arrays.items())
            )
    from fedunlearn.core.state_dicts import sha256
    from fedunlearn.serving.served import served

    return sha256(served(folder).tensors)
