"""A method for comparison: a function from a trained run to new weights."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedunlearn.core.failures import Failure, first_reason
from fedunlearn.core.messages import RunFunction, Weights
from fedunlearn.core.state_dicts import fix_statistics
from fedunlearn.core.tensors import finite
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.target_rows import RunOnTarget
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.rounds import Round, RoundLog
from fedunlearn.strategies import calls
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.unlearners.base import Candidate, Report, Unlearner


@dataclass
class Lab:
    """What a method may use. Weights are flat vectors, laid out as `log.layout` says. It counts the rounds."""

    strategy: Averaging
    backend: Backend
    target: Target
    holders: Collection[str] = ()
    """The clients whose training had the target in it."""
    client_rounds: float = 0
    _next: int = 0

    @property
    def log(self) -> RoundLog:
        return self.strategy.log

    @property
    def weights(self) -> Tensor:
        """A copy of the trained model's weights."""
        return self.log.checkpoint(self.log.rounds).weights.clone()

    def share(self, fraction: float) -> int:
        """Count the rounds that make up that share of the run's."""
        return math.ceil(fraction * self.log.rounds)

    def round(self, weights: Tensor, number: int | None = None, share: float = 1.0) -> Round:
        """Run a round of the retained clients: a new one, or logged round `number`, for `share` of the epochs."""
        self._next += number is None
        number, epochs = number or self.log.rounds + self._next, share * self.log.settings.local.epochs
        self.client_rounds += share
        return self.among(None, TrainState(weights), number, epochs)

    def among(
        self, clients: Collection[str] | None, start: TrainState, number: int, epochs: float | None = None
    ) -> Round:
        """Run a round of some clients, or of all. The caller counts it."""
        done = self.strategy.round(number, start, epochs, clients).on(self.backend)
        if done.failed and not done.cohort:
            raise FedUnlearnError(f"every client failed: {first_reason(done.failed)}.")
        return done

    def train(self, weights: Tensor, rounds: int) -> Tensor:
        for _ in range(rounds):
            weights = self.round(weights).end.weights
        return weights

    def at_leaver(
        self, work: Callable[..., None], weights: Tensor, given: Tensor | None = None, **options: float
    ) -> Tensor:
        """Return the weights after the leaving client has run `work(model, batches, given, **options)`.

        `work` is a module-level function that changes the model in place.
        """
        (client,) = self.target.whole_clients
        return self._result(client, _running(work, weights, given, options)).to(weights.device)

    def at_holders(
        self, work: Callable[..., None], weights: Tensor, given: Tensor | None = None, **options: float
    ) -> Tensor:
        """Do as `at_leaver` does at each client that holds the target, on the target's rows, and return the mean."""
        task = _running(work, weights, given, options)
        if rows := self.target.client_rows:
            task = RunOnTarget(**dict(task), names=self.strategy.folder.exclusions().names(rows))
        results = [self._result(client, task).to(weights.device) for client in self.holders]
        return torch.stack(results or [weights]).mean(0)

    def _result(self, client: str, task: RunFunction) -> Tensor:
        folder = self.strategy.folder
        result = self.backend.run(folder.config, calls.call(folder, {client: task}).assignments).get(client)
        if not isinstance(result, Weights) or not finite(result.weights):
            reason = result if isinstance(result, Failure) else "not finite"
            raise FedUnlearnError(f"the leaving client failed: {reason}.")
        return result.weights


def _running(
    work: Callable[..., None], weights: Tensor, given: Tensor | None, options: dict[str, float]
) -> RunFunction:
    name = f"{work.__module__}:{work.__name__}"
    return RunFunction(function=name, weights=weights, given=weights[:0] if given is None else given, options=options)


class RivalReport(Report, frozen=True):
    settings: dict[str, Any]


class Rival(Unlearner[Averaging]):
    """A method for comparison, whose result replaces the last checkpoint.

    It promises nothing, so the log stays and the erasure is still owed.
    """

    strategy = Averaging
    promise = "none"
    needs_leaver = False
    """Whether it has the leaving client work, and so forgets one whole client only."""
    needs_holders = False
    """Whether it has the clients that the target names work on its rows."""
    needs_classes = False

    @abstractmethod
    def forget(self, lab: Lab) -> Tensor:
        """Compute the new weights."""

    def is_default_for(self, target: Target) -> bool:
        return False

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        log = RoundLog(folder)
        if folder.manifest.deployed or not request.asked_by.startswith("user:"):
            return "it is for comparisons in a simulation, and erases nothing."
        if self.needs_classes and (reason := folder.config.data.not_a_classifier):
            return reason
        if self.needs_leaver and len(request.target.whole_clients) != 1:
            return "it forgets one whole client."
        if (self.needs_leaver or self.needs_holders) and folder.settings.privacy.noise:
            return "it has the leaving client train without noise, and this run is private."
        return "it needs a trained run with its whole round log." if log.oldest > 1 or not log.rounds else None

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        return dict.fromkeys(folder.exclusions().eligible, range(0))

    def unlearn(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate:
        lab = Lab(strategy, backend, request.target, tuple(request.target_rounds))
        weights = fix_statistics(self.forget(lab).detach().clone(), lab.log.layout)
        staged = lab.log.stage_result(TrainState(weights, lab.log.checkpoint(lab.log.rounds).optimizer))
        return Candidate(
            "none",
            [staged],
            client_rounds=math.ceil(lab.client_rounds),
            client_work=lab.client_rounds / lab.log.rounds,
            report=RivalReport(settings=vars(self), note="A method for comparison: nothing was erased."),
        )
