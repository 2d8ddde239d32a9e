from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from fedunlearn.core import inference, pooling
from fedunlearn.core.messages import Evaluated
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Column, Scaling, Schema
from fedunlearn.core.task import task_of

ROWS = 900


def task_for(name, classes=(), shape=(1,), **more):
    return task_of(Schema(task=name, classes=classes, shape=shape, kind="float", **more))


def replies(task, outputs, y):
    """What three unequal sites send for a model that gives these outputs."""
    model = nn.PReLU(init=1.0)
    rows = Rows(outputs, y, np.arange(ROWS).astype(str), np.arange(ROWS, dtype=np.uint64))
    parts = [rows.take(np.arange(*ends)) for ends in pairwise((0, 0, 7, 300, ROWS))]
    return [Evaluated(rows=len(part), sums=inference.score(task, model, part)) for part in parts]


def classification(draw):
    y = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), ROWS, True, generator=draw)
    outputs = 2 * torch.eye(3)[y] + 2 * torch.randn(ROWS, 3, generator=draw)
    said = outputs.argmax(1)
    return task_for("classification", (0, 1, 2)), outputs, y, {
        "accuracy": sk.accuracy_score(y, said),
        "balanced_accuracy": sk.balanced_accuracy_score(y, said),
        "auc": sk.roc_auc_score(y, outputs.double().softmax(1), multi_class="ovr"),
        "f1": sk.f1_score(y, said, average="macro"),
    }  # fmt: skip


def multi_label(draw):
    y = (torch.rand(ROWS, 3, generator=draw) < torch.tensor([0.5, 0.2, 0.05])).float()
    outputs = 3 * y - 2 + 2 * torch.randn(ROWS, 3, generator=draw)
    said = outputs > 0
    return task_for("multi-label", ("a", "b", "c")), outputs, y, {
        "accuracy": sk.accuracy_score(y, said),
        "balanced_accuracy": np.mean([*map(sk.balanced_accuracy_score, y.T, said.T, strict=True)]),
        "auc": sk.roc_auc_score(y, outputs),
        "f1": sk.f1_score(y, said, average="macro"),
        "micro_f1": sk.f1_score(y, said, average="micro"),
    }  # fmt: skip


def regression(draw):
    scalings = Scaling(centre=4096, scale=512), Scaling(centre=-1, scale=0.25)
    task = task_for("regression", targets=[Column(name="y", role="number", scaling=each) for each in scalings])
    y = torch.randn(ROWS, 2, generator=draw) - 0.4
    outputs = y + torch.randn(ROWS, 2, generator=draw) / 2
    own = [(each.double() * torch.tensor([512, 0.25]) + torch.tensor([4096, -1])) for each in (y, outputs)]
    expected = {"rmse": sk.root_mean_squared_error(*own), "mae": sk.mean_absolute_error(*own), "r2": sk.r2_score(*own)}
    return task, outputs, y, expected


def segmentation(draw):
    y = torch.randint(3, (ROWS, 2, 5), generator=draw)
    outputs = torch.eye(3)[y].movedim(-1, 1) + torch.randn(ROWS, 3, 2, 5, generator=draw)
    pixels = y.flatten(), outputs.argmax(1).flatten()
    return task_for("segmentation", (0, 1, 2), (2, 5)), outputs, y, {
        "dice": sk.f1_score(*pixels, labels=[1, 2], average="macro"),
        "iou": sk.jaccard_score(*pixels, labels=[1, 2], average="macro"),
        "pixel_accuracy": sk.accuracy_score(*pixels),
    }  # fmt: skip


@pytest.fixture(params=[classification, multi_label, regression, segmentation])
def case(request):
    return request.param(torch.Generator().manual_seed(0))


def test_sites_sums_pool_to_what_scikit_learn_finds_on_all_rows(case):
    task, outputs, y, expected = case
    found = pooling.metrics(task, replies(task, outputs, y))
    assert found.pop("auc", 0) == pytest.approx(expected.pop("auc", 0), abs=1e-3)
    assert found == pytest.approx(expected)


def test_a_site_that_lies_moves_the_metrics_only_as_far_as_its_rows_could(case):
    task, outputs, y, expected = case
    honest, draw = replies(task, outputs, y), torch.Generator().manual_seed(0)
    for _ in range(10):
        lie = Evaluated(rows=1, sums=1e308 * torch.randint(2, honest[0].sums.shape, generator=draw).double())
        pooling.check(task, lie)
        found = pooling.metrics(task, [*honest, lie])
        if "rmse" in found:
            assert found["rmse"] < 3 * expected["rmse"]
        else:
            assert found == pytest.approx(expected, abs=0.02)
    for sums in (-honest[1].sums, honest[1].sums / 0, honest[1].sums[1:], honest[1].sums.long()):
        with pytest.raises(ValueError, match="finite numbers"):
            pooling.check(task, Evaluated(rows=1, sums=sums))


def test_a_model_that_predicts_no_positives_is_shown_up():
    task, y = task_for("classification", (0, 1)), (torch.arange(ROWS) % 20 == 0).long()
    found = pooling.metrics(task, replies(task, torch.tensor([[3.0, 0.0]]).repeat(ROWS, 1), y))
    assert found == pytest.approx({"accuracy": 0.95, "balanced_accuracy": 0.5, "auc": 0.5, "f1": 0.95 / 1.95})


def test_divergences_have_their_textbook_values():
    ours, theirs = torch.randn(2, 6, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    dist = torch.distributions
    for task, law in (
        (task_for("regression"), lambda s: dist.Normal(s, 1)),
        (task_for("multi-label"), lambda s: dist.Bernoulli(logits=s)),
        (task_for("segmentation"), lambda s: dist.Categorical(logits=s.movedim(1, -1))),
    ):
        found = inference.divergence(task, ours.split(4), theirs.split(4))
        assert found == pytest.approx(float(dist.kl_divergence(law(theirs), law(ours)).mean()), rel=1e-5)
