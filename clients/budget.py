"""A client's privacy budget, kept on its own disk and enforced by the client itself.

One budget covers releases of statistics and rounds of private training. Each is booked before the work is done, so
that no crash can give it away for free.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from filelock import FileLock

from fedunlearn.clients.site import Site
from fedunlearn.errors import Refused
from fedunlearn.methods import privacy
from fedunlearn.methods.privacy import Steps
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
class Booked:
    releases: tuple[float, ...] = ()
    """The multiplier of each."""
    training: tuple[Steps, ...] = ()

    def with_steps(self, steps: Steps, times: int = 1) -> Self:
        alike = [old for old in self.training if old[:2] == steps[:2]]
        merged = steps._replace(number=times * steps.number + sum(old.number for old in alike))
        return replace(self, training=(*(old for old in self.training if old not in alike), merged))

    def epsilon(self, delta: float) -> float:
        if not self.training:
            return _total(self.releases, delta)
        return privacy.sampled_epsilon([*self.training, *(Steps(sigma, 1.0, 1) for sigma in self.releases)], delta)


@dataclass(frozen=True)
class PrivacyBudget:
    folder: Path
    cap: float
    max_epsilon: float
    """The most that one release or one round may spend."""
    delta: float

    @classmethod
    def of(cls, site: Site, simulated: tuple[float, float] | None = None) -> Self:
        """Find a client's budget. A real site has limits of its own, whatever the server's settings say.

        `simulated` is the cap and the δ of a simulated client whose training is not private.
        """
        if is_real(site):
            return cls(site.folder, *(float(site.node[f"privacy-{name}"]) for name in ("budget", "epsilon", "delta")))
        own = site.settings.privacy
        cap, delta = simulated if simulated and not own.noise else (own.budget, own.delta)
        return cls(site.folder, cap, privacy.MAX_EPSILON, delta)

    def spend(self, epsilon: float, delta: float) -> Spend:
        """Book a release."""
        if epsilon > self.max_epsilon or delta > self.delta:
            raise Refused(
                f"it allows a release at most epsilon {self.max_epsilon:g} and delta {self.delta:g}, "
                f"and was asked for {epsilon:g} and {delta:g}"
            )
        multiplier = _multiplier(epsilon, delta)
        with self._booked() as before:
            total = self._book(replace(before, releases=(*before.releases, multiplier)), "another release")
        return Spend(multiplier, len(before.releases), total)

    def spend_on_round(self, steps: Steps, ahead: int = 0) -> float:
        """Book a round, if the budget would also pay for `ahead` more like it, and return the total ε."""
        with self._booked() as before:
            if ahead:
                self._afford(before.with_steps(steps, 1 + ahead), f"{1 + ahead} more rounds")
            if (alone := Booked(training=(steps,)).epsilon(self.delta)) > self.max_epsilon:
                raise Refused(f"it allows a round at most epsilon {self.max_epsilon:g}, and was asked for {alone:.2f}")
            return self._book(before.with_steps(steps), "another round")

    @contextmanager
    def _booked(self) -> Iterator[Booked]:
        """Lock and read the file: a number for each release, and a list for each kind of step."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        path = self.folder / FILE
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            entries = json.loads(path.read_bytes()) if path.exists() else []
            training = tuple(Steps(*entry) for entry in entries if isinstance(entry, list))
            yield Booked(tuple(entry for entry in entries if not isinstance(entry, list)), training)

    def _book(self, booked: Booked, what: str) -> float:
        total = self._afford(booked, what)
        disk.write(self.folder / FILE, json.dumps([*booked.releases, *booked.training]).encode())
        return total

    def _afford(self, booked: Booked, what: str) -> float:
        if not (total := booked.epsilon(self.delta)) <= self.cap:
            raise Refused(f"{what} would take its epsilon to {total:.2f}, past its budget of {self.cap:g}")
        return total


def is_real(site: Site) -> bool:
    return "privacy-budget" in site.node


def is_private(site: Site) -> bool:
    """Say whether the rows that a client trains on may reach the server only under noise."""
    return bool(site.settings.privacy.noise) or insists(site)


def insists(site: Site) -> bool:
    """Say whether a real site demands private training, whatever the server's settings say."""
    return bool(site.node.get("private-only"))


def refuse_if_private(site: Site, work: str) -> None:
    if is_private(site):
        raise Refused(f"it takes part only under privacy.noise, and no noise covers {work}")
