"""fedunlearn compare EXPERIMENT.toml --out DIR --methods lmcleaner,rewind:Rewind"""

from dataclasses import dataclass

import fedunlearn


@dataclass
class Rewind(fedunlearn.Rival):
    """Go back part of the way, and run those rounds again without the target."""

    name = "rewind"
    share: float = 0.25

    def forget(self, lab: fedunlearn.Lab):
        start = lab.log.rounds - lab.share(self.share)
        weights = lab.log.checkpoint(start).weights
        for number in range(start + 1, lab.log.rounds + 1):
            weights = lab.round(weights, number).end.weights
        return weights
