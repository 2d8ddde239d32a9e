import numpy as np
import pytest

from fedunlearn.data.sources import open_source
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.methods.purge.plan import assign_parts
from fedunlearn.storage.folder import site_folder

SETTINGS = {"strategy": "purge", "data__clients": 2, "purge__teacher_epochs": 1, "purge__student_epochs": 1}


@pytest.fixture
def taught(train):
    """A run, the ids in each slice of its client "0", and that teacher's own folder."""
    run = train(**SETTINGS, purge__students=1)
    rows = open_source(run.folder.settings).client_data("0", run.folder.config.data).train
    numbers = assign_parts(rows.keys, 3, 0, "teacher slice", "0")
    return run, [rows.ids[numbers == n].tolist() for n in range(3)], site_folder(run.path, "0") / "teacher"


def test_a_teacher_retrains_only_from_the_slice_that_held_the_rows(taught, monkeypatch):
    run, slices, folder = taught
    before, fitted, real = set(folder.iterdir()), [], Learner.fit

    def fit(learner, number, epochs, x, targets, *rest):
        fitted.extend([number] if targets.dim() == 1 else [])
        real(learner, number, epochs, x, targets, *rest)

    monkeypatch.setattr(Learner, "fit", fit)
    run.forget("0", samples=slices[1][:1])
    after = set(folder.iterdir())
    assert fitted == [1, 2] and len(after) == 3 and len(before & after) == 1


def test_a_damaged_checkpoint_is_trained_again_and_never_used(taught, train, tmp_path):
    run, slices, folder = taught
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-4] + np.float32(1).tobytes())
    (tmp_path / "ids.txt").write_text(slices[2][0])
    fresh = train(**SETTINGS, purge__students=1, exclude_samples="0:ids.txt")
    assert run.forget("0", samples=slices[2][0]).model_after == fresh.model_sha256
