"""Works out all that serving some requests would change, any noise included, without changing any of it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedunlearn.errors import Refused
from fedunlearn.methods.noise import GaussianMechanism
from fedunlearn.methods.privacy import noise_multiplier, total_epsilon
from fedunlearn.online import doubts
from fedunlearn.online.audit import Audit
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.fidelity import Findings, check_log
from fedunlearn.online.log import Snapshot, StepLog
from fedunlearn.online.removal import Removal, in_order
from fedunlearn.online.requests import DeleteRequest, QueuedRequest
from fedunlearn.online.response import C, LinearResponse
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.sweep import StepSweep, choose_method
from fedunlearn.online.training import Training


@dataclass(frozen=True)
class Correction:
    """A deletion that has been computed but not applied.

    Read `audit`, then hand it to `apply_correction`. It holds a rewritten copy of the log's tail.
    """

    audit: Audit
    state: Snapshot = field(repr=False)
    log: StepLog = field(repr=False)
    revision: int = field(default=0, repr=False)
    queued: Sequence[QueuedRequest] = field(default=(), repr=False)


def compute(
    derivatives: Derivatives,
    log: StepLog,
    removal: Removal,
    settings: CorrectionSettings,
    earlier: Sequence[Audit],
    *,
    check: bool,
) -> Correction:
    training = derivatives.training
    ranks, now = training.ranks, training.read()
    method = choose_method(training, log, removal, settings)
    response = LinearResponse(derivatives, settings, removal.steps, damping=settings.damping)
    with derivatives.session():
        found = Findings(doubts={doubts.UNCHECKED: method.begin})
        if check:
            found = check_log(derivatives, log, removal.steps[0], method.checked)
        sweep = StepSweep(derivatives, log, removal, method, response)
        state = sweep.run(now)
    if ranks.any(not state.weights.isfinite().all()):
        raise Refused('The corrected weights are not finite, so nothing was changed. Try method="replay".')
    v = ranks.whole(state.weights - now.weights)
    norm = v.norm().item()
    causes = found.doubts | doubts.inherited(earlier, method.begin)
    if method.replay:
        causes |= sweep.doubts | doubts.about_decisions(training, log, removal, found.overflows, sweep.overflows)
    exact = method.replay and not causes
    audit = Audit(
        batches=in_order(removal.batches),
        samples=in_order(removal.samples),
        steps=removal.steps,
        applied_at=log.step,
        refeed=removal.refeed,
        method="replay" if method.replay else "correct",
        guarantee="exact" if exact else "approximate",
        norm=norm,
        sha256=hashlib.sha256(v.cpu().numpy().data).hexdigest(),
        mismatch=found.mismatch,
        stale_buffers=bool(training.buffer_names) and not method.buffers,
        gradient_calls=sweep.gradient_calls,
        bound=0.0 if exact else C * norm,
        doubts=tuple(cause.format(step=step) for cause, step in causes.items()),
    )
    if not method.replay:
        audit = response.report(audit)
    rewritten = log.rewritten(sweep.entries, sweep.snapshots)
    return Correction(audit, state, replace(rewritten, skipped=removal.kept(log.tail).batches))


def with_noise(
    correction: Correction, training: Training, requests: Sequence[DeleteRequest], earlier: Sequence[Audit]
) -> Correction:
    """Add Gaussian noise for (ε, δ)-unlearning, scaled to the estimated error of the correction.

    One draw serves every request of a pass, so the strictest of them sets it.
    """
    budgets = [(request.epsilon, request.delta) for request in requests if request.epsilon is not None]
    if not budgets or correction.audit.guarantee == "exact":
        return correction
    multiplier, delta = max((noise_multiplier(epsilon, delta), delta) for epsilon, delta in budgets)
    spent = [record.noise_multiplier for record in earlier if record.noise_multiplier is not None]
    audit = replace(
        correction.audit,
        guarantee="conditional",
        noise_multiplier=multiplier,
        noise_std=multiplier * correction.audit.bound,
        delta=delta,
        total_epsilon=total_epsilon([*spent, multiplier], delta),
    )
    if not audit.noise_std:
        return replace(correction, audit=audit)
    added, log = _draw_noise(training, audit.noise_std), correction.log
    last = log.entries[-1]

    def noisy(snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, weights=snapshot.weights + added.to(snapshot.weights))

    logged = added if last.noise is None else added + last.noise.to(added)
    snapshots = {step: noisy(snapshot) for step, snapshot in log.snapshots.items() if step == log.step}
    log = log.rewritten([replace(last, noise=logged)], snapshots)
    return replace(correction, audit=audit, state=noisy(correction.state), log=log)


def _draw_noise(training: Training, std: float) -> Tensor:
    """Draw noise that the training seed does not predict, and on which all ranks agree."""
    generator = np.random.default_rng(training.ranks.gather(secrets.randbits(128))[0])
    size = sum(parameter.numel() for parameter in training.parameters)
    noise = GaussianMechanism(std, generator.bytes).noise(torch.Size([size]), sensitivity=1)
    return training.ranks.part(noise.to(training.device, training.parameters[0].dtype))
