"""FedEraser (Liu et al., 2021): redo some rounds briefly, for a new direction with each old update's length."""

from dataclasses import dataclass

from torch import Tensor

from fedunlearn.core.state_dicts import fix_statistics
from fedunlearn.methods.aggregators import weighted_mean
from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class FedEraser(Rival):
    name = "federaser"
    interval: int = 2
    effort: float = 0.5

    def forget(self, lab: Lab) -> Tensor:
        log, weights = lab.log, lab.log.checkpoint(0).weights
        for number in range(1, log.rounds + 1, self.interval):
            new = lab.round(weights, number, self.effort)
            if not new.cohort:
                continue
            old = log.updates(number).whole([list(log.cohort(number)).index(client) for client in new.cohort])
            for span in (log.layout.spans[spec] for spec in log.layout.weights):
                length = new.updates[:, span].norm(dim=1, keepdim=True).clamp(min=1e-12)
                new.updates[:, span] *= old[:, span].norm(dim=1, keepdim=True) / length
            step = weighted_mean(new.updates, [stats.rows for stats in new.cohort.values()])
            weights = fix_statistics(weights + step, log.layout)
        return weights
