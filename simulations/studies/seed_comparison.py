"""One seed of a comparison: train once, and apply each method to a copy."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from fedunlearn.data.sources import open_source
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.evaluation.results import Cost, Seed, Trial
from fedunlearn.methods.table import STRATEGIES
from fedunlearn.settings.loading import Experiment
from fedunlearn.simulations.audit.reference_models import ReferenceModels
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.simulations.run import Run
from fedunlearn.simulations.scenarios import scenario
from fedunlearn.simulations.studies.shadows import ulira
from fedunlearn.simulations.studies.traffic import MeteredBackend
from fedunlearn.simulations.training import train
from fedunlearn.storage import disk
from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies.unlearners.table import register


@dataclass(frozen=True)
class SeedComparison:
    experiment: Experiment
    out: Path
    methods: Sequence[str]
    strict: bool
    """Whether a method that does not apply is reported, or passed over."""
    shadows: int = 0

    def run(self) -> Seed:
        """Try each method. Each result is saved as it comes, so an interrupted comparison goes on where it stopped."""
        saved = self.out / "seed.json"
        result = Seed.model_validate_json(saved.read_bytes()) if saved.exists() else None
        names = [register(method, self.experiment.home) for method in self.methods]
        for name in names:
            if result is None or name not in {trial.method for trial in result.trials}:
                result = result or self._main.references.seed([], self._main.references.curve(self._main.run.folder))
                if trial := self._try(name):
                    result = result.model_copy(update={"trials": [*result.trials, trial]})
                _save(saved, result)
        assert result
        if self.shadows:
            result = self._with_ulira(result)
            _save(saved, result)
        order = {name: position for position, name in enumerate(names)}
        chosen = sorted((t for t in result.trials if t.method in order), key=lambda trial: order[trial.method])
        return result.model_copy(update={"trials": chosen})

    @cached_property
    def _main(self) -> TrainedRun:
        settings = self.experiment.settings
        return TrainedRun(self.experiment, self.out / "run", settings.strategy if settings.averages else "fedavg")

    def _try(self, method: str) -> Trial | None:
        try:
            own = method in STRATEGIES  # it trains in its own way, and so has its own run and its own retrain
            return (TrainedRun(self.experiment, self.out / method, method) if own else self._main).trial(method)
        except FedUnlearnError as error:
            return None if isinstance(error, Refused) and not self.strict else Trial(method=method, error=str(error))

    def _with_ulira(self, result: Seed) -> Seed:
        owed = [t.method for t in result.trials if t.ulira_auc is None and not t.error and t.method not in STRATEGIES]
        if not owed:
            return result
        trained = self._main
        rows = EvalSplits(trained.run.folder, [trained.target]).forgotten
        if not trained.target.whole_clients or not rows:
            raise Refused("shadow runs need a scenario whose target is a whole client.")
        client = trained.target.whole_clients[0]
        aucs = ulira(Retrainer(trained.run.folder), client, rows, self.shadows, owed, trained.forget)
        trials = [t.model_copy(update={"ulira_auc": aucs.get(t.method, t.ulira_auc)}) for t in result.trials]
        return result.model_copy(update={"trials": trials})


class TrainedRun:
    """A trained run, and what its methods are measured against."""

    def __init__(self, experiment: Experiment, out: Path, strategy: str) -> None:
        settings = experiment.settings.dotted() | {"strategy": strategy, "serve": None}
        self.run = train(out=out, settings=settings, home=experiment.home)
        config = self.run.folder.config
        self.target: Target = scenario(config.settings, config.data).target(open_source(config.settings, config.home))

    @cached_property
    def references(self) -> ReferenceModels:
        return ReferenceModels(Retrainer(self.run.folder), EvalSplits(self.run.folder, [self.target]), self.run.model())

    def forget(self, run: Run, method: str, dry_run: bool = False) -> Request:
        target = self.target
        return run.forget(target.clients, samples=target.samples, label=target.label, method=method, dry_run=dry_run)

    def trial(self, method: str) -> Trial:
        with tempfile.TemporaryDirectory() as scratch:
            sent: list[int] = []
            copy = Run(shutil.copytree(self.run.path, Path(scratch, "run")), partial(MeteredBackend, sent=sent))
            receipt = self.forget(copy, method)
            cost = Cost(seconds=receipt.seconds, client_rounds=receipt.client_rounds, bytes_sent=sum(sent))
            references = self.references
            if copy.folder.config.data != self.run.folder.config.data:  # the target's part went from the schema too
                references = ReferenceModels(Retrainer(copy.folder), EvalSplits(copy.folder, [self.target]), None)
            curve = references.curve(copy.folder) if receipt.guarantee == "approximate" else []
            return references.judge(method, copy.model(), cost=cost, receipts=[receipt], curve=curve)


def _save(path: Path, result: Seed) -> None:
    disk.write(path, result.model_dump_json().encode())
