"""The rows that a simulated run's models are measured on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from fedunlearn.core import inference, state_dicts
from fedunlearn.core.rows import Rows, joined, sample
from fedunlearn.data.alternatives import Alternatives
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.evaluation.evaluator import Evaluator
from fedunlearn.evaluation.language.evaluator import LanguageEvaluator
from fedunlearn.evaluation.results import Curve
from fedunlearn.models.building import rebuild
from fedunlearn.simulations.data_cache import client_data
from fedunlearn.simulations.scenarios import scenario
from fedunlearn.storage.folder import RunFolder, site_folder
from fedunlearn.storage.request import Target
from fedunlearn.storage.rounds import RoundLog

MEASURED_ROWS, CURVE_ROWS = 2000, 500
MEASURED_TEXTS, CURVE_TEXTS = 100, 8
"""A language model's rows cost far more to measure."""


class EvalSplits:
    """A run's rows, sorted by what the targets make of them."""

    def __init__(self, folder: RunFolder, targets: Sequence[Target]) -> None:
        self.folder, self.targets, self.retained = folder, targets, dict[str, Rows]()
        self.complete = True
        """Whether everything that was forgotten is still in the clients' files."""
        config, exclusions = folder.config, folder.exclusions()
        source = open_source(config.settings, config.home)
        classes = config.data.positions(t.label for t in self.targets if t.label)
        clients = [c for c, s in exclusions.states.items() if s != "excluded" and c not in self.folder.manifest.empty]
        at_start = replace(exclusions, requests=()).omissions(clients)
        people = [subject for target in self.targets for subject in target.subjects or ()]
        gone, held_out = [], []
        for client, omitted in exclusions.omissions(clients).items():
            leaves = any(client in t.whole_clients for t in self.targets)
            try:
                own = client_data(source, config, client, site_folder(self.folder.path, client), omitted)
            except Refused:
                if not leaves:
                    raise
                self.complete = False
                continue
            rows = own.train.without(own.named(at_start[client]))
            ids = exclusions.names({row for t in self.targets if t.clients == (client,) for row in t.samples or ()})
            named = own.named(exclusions.names([*ids.rows, *people]))
            self.complete &= not own.has_lost(named)
            kept = sample(rows, 0) if leaves else rows.without(named, classes)
            gone.append(sample(rows.without(kept.keys), MEASURED_ROWS))
            if kept:
                self.retained[client] = sample(kept, max(1, MEASURED_ROWS // len(clients)))
                held_out.append(own.held_out)
        self.forgotten = sample(joined(gone), MEASURED_ROWS) or None
        self.test = sample(source.test(config.data) or joined(held_out), 5 * MEASURED_ROWS)
        if not self.test:
            raise Refused(
                "there are no test rows to measure on. Train with data.test, or with data.test-share above 0."
            )
        self._alternatives = Alternatives.read(config.settings.data, config.data, [*gone, *self.retained.values()])
        self._model, self._few = (
            rebuild(config),
            sample(self.test, CURVE_TEXTS if config.data.generates else CURVE_ROWS),
        )

    def curve(self, folder: RunFolder) -> Curve:
        """Measure the main metric after each round from a run's log, where that is whole."""
        log = RoundLog(folder)
        whole = folder.settings.averages and log.oldest == 1
        return [self._measure(log, number) for number in range(log.rounds + 1)] if whole else []

    def tracing(self, curve: Curve) -> Callable[[RunFolder], None]:
        """Make a watcher that fills `curve` in as a run that keeps no log trains."""

        def watch(folder: RunFolder) -> None:
            if folder.settings.averages:
                curve.append(self._measure(RoundLog(folder), len(curve)))

        return watch

    def _measure(self, log: RoundLog, number: int) -> float:
        state_dicts.load(self._model, log.checkpoint(number).weights, log.layout)
        task = self.folder.config.task
        return inference.metrics(task, self._model, self._few).get(task.main_metric, 0.0)

    def evaluator(self, before: nn.Module | None) -> Evaluator:
        settings = self.folder.settings
        case = scenario(settings, self.folder.config.data)
        aimed = any(settings.scenario.client in (t.clients or ()) for t in self.targets)
        unseen = case.taught(self.test) if aimed else self.test
        task = self.folder.config.task
        if task.schema.generates:
            each = max(1, MEASURED_TEXTS // len(self.retained))
            retained = {client: sample(rows, each) for client, rows in self.retained.items()}
            test, gone = sample(self.test, MEASURED_TEXTS), self.forgotten and sample(self.forgotten, MEASURED_TEXTS)
            local = settings.local
            return LanguageEvaluator(
                task, test, retained, gone, test, None, before, local.lr, local, self._alternatives
            )
        if self.forgotten and not task.schema.not_a_classifier:  # or else the attack would be telling classes apart
            unseen = unseen.without((), set(unseen.y.tolist()).difference(self.forgotten.y.tolist()))
        lr = settings.local.lr if settings.local.optimizer == "sgd" else 0.05
        unseen = sample(unseen, MEASURED_ROWS)
        return Evaluator(task, self.test, self.retained, self.forgotten, unseen, case.probe(self.test), before, lr)
