"""Work out everything that serving some requests would change, without changing any of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.online import doubts, noise
from fedunlearn.online.audit import Audit
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.fidelity import Findings, check_log
from fedunlearn.online.log import Snapshot, StepLog
from fedunlearn.online.removal import Removal, in_order
from fedunlearn.online.requests import DeleteRequest, Ticket
from fedunlearn.online.response import LinearResponse
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.stability import C
from fedunlearn.online.sweep import StepSweep, choose_route
from fedunlearn.online.training import Training


@dataclass(frozen=True)
class Correction:
    """Read `audit`, then hand it to `apply_correction`. It holds a rewritten copy of the log's tail."""

    audit: Audit
    state: Snapshot = field(repr=False)
    log: StepLog = field(repr=False)
    revision: int = field(default=0, repr=False)
    tickets: Sequence[Ticket] = field(default=(), repr=False)


def compute(
    training: Training,
    derivatives: Derivatives,
    log: StepLog,
    removal: Removal,
    settings: CorrectionSettings,
    earlier: Sequence[Audit],
    *,
    check: bool,
) -> Correction:
    ranks, now = training.ranks, training.read()
    route = choose_route(training, log, removal, settings)
    response = LinearResponse(derivatives, ranks, settings, removal.steps, damping=settings.damping)
    with derivatives.session():
        found = Findings(doubts={doubts.UNCHECKED: route.begin})
        if check:
            found = check_log(training, derivatives, log, removal.steps[0], route.checked)
        sweep = StepSweep(training, derivatives, log, removal, route, response)
        state = sweep.run(now)
    if ranks.any(not state.point.weights.isfinite().all()):
        raise Refused('The corrected weights are not finite, so nothing was changed. Try method="replay".')
    v = ranks.whole(state.point.weights - now.point.weights)
    norm = v.norm().item()
    causes = found.doubts | doubts.inherited(earlier, route.begin)
    if route.replay:
        causes |= sweep.doubts | doubts.about_decisions(training, log, removal, found.overflows, sweep.overflows)
    exact = route.replay and not causes
    audit = Audit(
        batches=in_order(removal.batches),
        samples=in_order(removal.samples),
        steps=removal.steps,
        applied_at=log.step,
        refeed=removal.refeed,
        method="replay" if route.replay else "correct",
        guarantee="exact" if exact else "approximate",
        norm=norm,
        sha256=hashlib.sha256(v.cpu().numpy().data).hexdigest(),
        mismatch=found.mismatch,
        stale_buffers=bool(training.buffer_names) and not route.buffers,
        gradient_calls=sweep.gradient_calls,
        bound=0.0 if exact else C * norm,
        doubts=tuple(cause.format(step=step) for cause, step in causes.items()),
    )
    if not route.replay:
        decay = response.decay
        decay.record(norm, carried_with_curvature=False)
        audit = replace(
            audit,
            mode=settings.mode,
            curvature_calls=response.calls,
            horizon=decay.steps,
            initial_norm=decay.peak,
            gamma=decay.gamma,
            bound=decay.bound,
            damping=response.damping,
            damped_steps=response.damped_steps,
        )
    rewritten = log.rewritten(sweep.entries, sweep.snapshots)
    return Correction(audit, state, replace(rewritten, skipped=removal.kept(log.tail).batches))


def with_noise(
    correction: Correction, training: Training, requests: Sequence[DeleteRequest], earlier: Sequence[Audit]
) -> Correction:
    audit = noise.calibrate(correction.audit, requests, earlier)
    if not audit.noise_std:
        return replace(correction, audit=audit)
    added, log = noise.draw(training, audit.noise_std), correction.log
    last = log.entries[-1]

    def noisy(state: Snapshot) -> Snapshot:
        return replace(
            state, point=TrainState(state.point.weights + added.to(state.point.weights), state.point.optimizer)
        )

    logged = added if last.noise is None else added + last.noise.to(added)
    snapshots = {step: noisy(state) for step, state in log.snapshots.items() if step == log.step}
    log = log.rewritten([replace(last, noise=logged)], snapshots)
    return replace(correction, audit=audit, state=noisy(correction.state), log=log)
