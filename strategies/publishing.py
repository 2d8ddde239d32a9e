"""The one way in which a run's stored state, and so its served model, changes."""

from collections.abc import Iterable, Sequence

from fedunlearn.core import state_dicts
from fedunlearn.core.tensors import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.serving.served import served
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import Staged


def publish(folder: RunFolder, staged: Sequence[Staged], erased: Iterable[str] = ()) -> str:
    """Name `staged` in the ledger, drop what descends from `erased`, and return the served model's hash.

    A model that is not finite is refused, with nothing changed. The files of what was dropped stay until the
    store deletes its unnamed files.
    """
    with folder.changing():
        folder.store.replace(staged, erased)
        model = served(folder)
        masks = folder.manifest.wrapped  # an app's arrays may include a mask of infinities
        if broken := [name for name, t in model.tensors.items() if not finite(t) and (not masks or t.isnan().any())]:
            raise FedUnlearnError(f"the new model is not finite in {broken[0]}, so it was not published.")
        digest, before = state_dicts.sha256(model.tensors), folder.database.fact("served") or {}
        folder.versions.add(digest if model.tensors else None, model.rounds)
        still_true = before if before.get("sha256") == digest else {}
        now = {"sha256": digest, "rounds": model.rounds, "details": model.details}
        folder.database.set_fact("served", still_true | now)
        return digest


def withdraw(folder: RunFolder, names: Sequence[str]) -> None:
    """Take artefacts out of the served model first, and hash what is left afterwards, as that takes longer."""
    with folder.changing():
        folder.store.replace([], names)
        folder.database.set_fact("served", folder.database.fact("served") | {"sha256": None, "metrics": {}})
    publish(folder, [])


def record_metrics(folder: RunFolder, metrics: dict[str, float]) -> None:
    """Record the served model's metrics, which are shown for as long as that model stays the same."""
    folder.database.set_fact("served", folder.database.fact("served") | {"metrics": metrics})
