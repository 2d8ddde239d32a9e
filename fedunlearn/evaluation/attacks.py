"""Attacks that try to find the forgotten data again."""

import copy

import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.preprocessing import scale
from torch import Tensor, nn

from fedunlearn.core import inference
from fedunlearn.core.features import Overlaid, find_split
from fedunlearn.core.optimizer_settings import Local
from fedunlearn.core.optimizers import optimizer
from fedunlearn.core.rows import Rows, joined
from fedunlearn.core.task import Task
from fedunlearn.errors import Refused

MAX_STEPS, RELEARNING_ROWS = 50, 64


def membership(members: Tensor, others: Tensor) -> tuple[float, float]:
    """Rate a threshold on a score that is higher for members: its AUC, and its true positive rate at 1% false.

    >>> membership(torch.tensor([3.0, 1.0]), torch.tensor([2.0, 0.0]))
    (0.75, 0.5)
    """
    truth, scores = [1] * len(members) + [0] * len(others), torch.cat([members, others]).nan_to_num()
    false, true, _ = roc_curve(truth, scores)
    return float(roc_auc_score(truth, scores)), float(true[false <= 0.01].max())


def fits(task: Task, model: nn.Module, rows: Rows) -> Tensor:
    """Score how well a model fits each row."""
    return torch.cat([task.fit(*batch) for batch in inference.with_targets(task, model, rows)])


def likelihood_ratios(margins: Tensor, member: Tensor) -> Tensor:
    """Compute the scores of U-LiRA (Hayes et al., arXiv 2403.01218). Both arguments are shadow runs × rows.

    Each run in turn is the one attacked. The others give each row's mean margin where it was trained on and then
    forgotten, and where it was never seen. The variance is pooled over rows, as few runs cannot give each its own.
    """
    ratios = torch.empty_like(margins)
    for run in range(len(margins)):
        others = (torch.arange(len(margins)) != run)[:, None]
        densities = []
        for side in (member & others, ~member & others):
            mean = (margins * side).sum(0) / side.sum(0).clamp(min=1)
            spread = (margins - mean)[side].std().clamp(min=1e-6)
            densities.append(-(((margins[run] - mean) / spread) ** 2) / 2 - spread.log())
        ratios[run] = densities[0] - densities[1]
    return ratios


def relearning_steps(task: Task, model: nn.Module, rows: Rows, old_loss: float, lr: float) -> int:
    """Count the steps of gradient descent on the forgotten rows until their loss is about as low as it once was."""
    model = copy.deepcopy(weights_of(model)).eval()
    parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    update, x = optimizer(parameters, Local(lr=lr)), rows.x[:]
    for step in range(MAX_STEPS):
        loss = task.loss(model(x), rows.y)
        if loss <= 1.1 * old_loss:
            return step
        update(torch.autograd.grad(loss, parameters, allow_unused=True))
    return MAX_STEPS


def probe_accuracy(model: nn.Module, forgotten: Rows, retained: Rows) -> float | None:
    """Fit a linear classifier on the features of retained rows and half the forgotten ones, and score it on the rest.

    The result is None where the model has no one layer of features.
    """
    if len(forgotten) < 2:
        return None
    try:
        split = find_split(weights_of(model), retained.x[:2])
    except Refused:
        return None
    features = scale(split.features(joined([retained, forgotten]).x).double().nan_to_num(0, 0, 0).numpy())
    labels, held = torch.cat([retained.y, forgotten.y]).numpy(), len(forgotten) // 2
    return float(RidgeClassifier(10.0).fit(features[:-held], labels[:-held]).score(features[-held:], labels[-held:]))


@torch.no_grad()
def in_8_bits(model: nn.Module) -> nn.Module:
    """Round a copy of the model to 8 bits, which can undo a correction that is small beside the weights."""
    model = copy.deepcopy(model)
    for weight in (p for p in model.parameters() if p.dim() > 1):
        step = weight.abs().max().clamp(min=1e-30) / 127
        weight.copy_((weight / step).round() * step)
    return model


def weights_of(model: nn.Module) -> nn.Module:
    """Take any mask or filter off the model, as whoever has the file can."""
    return model.unfiltered() if isinstance(model, Overlaid) else model
