"""Retraining with a few clients a round, in turn: what an erasure's work would buy if no log had been kept."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class SampledRetrain(Rival):
    name = "sampled-retrain"
    share: float = 1 / 5
    """The share of each round's retained clients that run it, and at least one. All of them run the last."""

    def forget(self, lab: Lab) -> Tensor:
        log, retained = lab.log, lab.strategy.folder.exclusions().retained.difference(lab.target.whole_clients)
        state, turns = log.checkpoint(0), Counter[str]()
        for number in range(1, log.rounds + 1):
            cohort = sorted(retained.intersection(log.cohort(number)), key=lambda client: (turns[client], client))
            chosen = cohort if number == log.rounds else cohort[: max(1, round(self.share * len(cohort)))]
            turns.update(chosen)
            state = lab.among(chosen, state, number).end
            lab.client_rounds += len(chosen) / max(1, len(cohort))
        return state.weights
