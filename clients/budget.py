"""A client's privacy budget, kept on its own disk and enforced by the client itself."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from fedunlearn.errors import Refused
from fedunlearn.methods import privacy
from fedunlearn.storage import disk

FILE = "privacy.json"

# A worker asks the same questions for each of its simulated clients.
_multiplier, _total = cache(privacy.noise_multiplier), cache(privacy.total_epsilon)


@dataclass(frozen=True)
class Spend:
    multiplier: float
    number: int
    """How many releases came before this one."""
    total_epsilon: float


@dataclass(frozen=True)
class PrivacyBudget:
    folder: Path
    cap: float
    max_epsilon: float
    """The most that one release may spend."""
    delta: float

    def spend(self, epsilon: float, delta: float) -> Spend:
        """Record a release before it is made, so that no crash can give it away for free."""
        if epsilon > self.max_epsilon or delta > self.delta:
            raise Refused(
                f"it allows a release at most epsilon {self.max_epsilon:g} and delta {self.delta:g}, "
                f"and was asked for {epsilon:g} and {delta:g}"
            )
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        path, multiplier = self.folder / FILE, _multiplier(epsilon, delta)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            multipliers = (*(json.loads(path.read_bytes()) if path.exists() else ()), multiplier)
            total = _total(multipliers, self.delta)
            if total > self.cap:
                raise Refused(f"another release would take its epsilon to {total:.2f}, past its budget of {self.cap:g}")
            disk.write(path, json.dumps(multipliers).encode())
        return Spend(multiplier, len(multipliers) - 1, total)
