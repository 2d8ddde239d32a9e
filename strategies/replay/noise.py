"""The privacy cost of running a noisy app's rounds again."""

import math
from dataclasses import dataclass
from typing import Any

from fedunlearn.methods import privacy
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.replay import copies

DELTA = 1e-5
RELEASES = "extra releases"
"""The ledger's fact that counts the noisy rounds which all erasures have run, those that failed too."""


@dataclass
class ExtraNoise:
    """The noisy rounds of one request."""

    folder: RunFolder
    rounds: int = 0

    def count(self, rounds: int) -> None:
        if rounds:
            self.rounds += rounds
            self.folder.database.set_fact(RELEASES, (self.folder.database.fact(RELEASES) or 0) + rounds)

    def cost(self, strategy: Any, trained: int) -> dict[str, float]:
        """Give the counts, and compose them where the noise is that of one of Flower's wrappers."""
        if not self.rounds:
            return {}
        total = trained + self.folder.database.fact(RELEASES)
        cost: dict[str, float] = {"extra_rounds": self.rounds, "total_rounds": total}
        if multiplier := copies.attribute(strategy, "noise_multiplier"):
            if count := copies.attribute(strategy, "clipped_count_stddev"):  # adaptive clipping releases a count too
                multiplier = (multiplier**-2 + (2 * count) ** -2) ** -0.5
            extra, whole = (privacy.total_epsilon([multiplier / math.sqrt(n)], DELTA) for n in (self.rounds, total))
            cost |= {"noise_multiplier": multiplier, "extra_epsilon": extra, "total_epsilon": whole, "delta": DELTA}
        return cost


def describe(cost: dict[str, float]) -> str:
    """Put a cost into a sentence for the receipt."""
    figures = ": ε is now {total_epsilon:.3g} at δ = {delta:g}, with no credit for sampling" if "delta" in cost else ""
    sentence = "The app adds noise. The {extra_rounds} round(s) run again drew fresh noise, and add to its privacy cost"
    return f"{sentence}{figures}.".format(**cost)
