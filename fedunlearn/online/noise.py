"""Gaussian noise for (ε, δ)-unlearning, scaled to the estimated error of a correction."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedunlearn.methods.noise import GaussianMechanism
from fedunlearn.methods.privacy import noise_multiplier, total_epsilon
from fedunlearn.online.audit import Audit
from fedunlearn.online.requests import DeleteRequest
from fedunlearn.online.training import Training


def calibrate(audit: Audit, requests: Sequence[DeleteRequest], earlier: Sequence[Audit]) -> Audit:
    """One draw serves every request of a pass, so the strictest of them sets it."""
    budgets = [(request.epsilon, request.delta) for request in requests if request.epsilon is not None]
    if not budgets or audit.guarantee == "exact":
        return audit
    multiplier, delta = max((noise_multiplier(epsilon, delta), delta) for epsilon, delta in budgets)
    spent = [record.noise_multiplier for record in earlier if record.noise_multiplier is not None]
    return replace(
        audit,
        guarantee="conditional",
        noise_multiplier=multiplier,
        noise_std=multiplier * audit.bound,
        delta=delta,
        total_epsilon=total_epsilon([*spent, multiplier], delta),
    )


def draw(training: Training, std: float) -> Tensor:
    """Noise that the training seed does not predict, and on which all ranks agree."""
    generator = np.random.default_rng(training.ranks.gather(secrets.randbits(128))[0])
    size = sum(parameter.numel() for parameter in training.parameters)
    noise = GaussianMechanism(std, generator.bytes).noise(torch.Size([size]), sensitivity=1)
    return training.ranks.part(noise.to(training.device, training.parameters[0].dtype))
