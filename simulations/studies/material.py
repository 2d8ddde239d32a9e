"""The rows that a simulated run's models are measured on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from fedunlearn.audit.exam import Exam
from fedunlearn.audit.metrics import accuracy
from fedunlearn.audit.results import Curve
from fedunlearn.data.rows import Rows, joined, sample
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.ledger.folder import RunFolder, site_folder
from fedunlearn.ledger.request import Target
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.models import state
from fedunlearn.models.building import rebuild
from simulations.holdings import holding
from simulations.scenarios import scenario

MOST_ROWS, CURVE_ROWS = 2000, 500


@dataclass
class Material:
    """A run's rows, sorted by what the targets make of them."""

    folder: RunFolder
    targets: Sequence[Target]
    retained: dict[str, Rows] = field(default_factory=dict)
    forgotten: Rows | None = None
    complete: bool = True
    """Whether everything that was forgotten is still in the clients' files."""

    def __post_init__(self) -> None:
        brief, standing = self.folder.brief, self.folder.standing()
        source = open_source(brief.settings, brief.home)
        classes = brief.data.positions(t.label for t in self.targets if t.label)
        clients = [c for c, s in standing.states.items() if s != "excluded" and c not in self.folder.manifest.empty]
        gone, held_out = [], []
        for client, omitted in standing.omissions(clients).items():
            leaves = any(client in t.whole_clients for t in self.targets)
            try:
                own = holding(source, brief, client, site_folder(self.folder.path, client), omitted)
            except Refused:
                if not leaves:
                    raise
                self.complete = False
                continue
            rows = own.train.without(self.folder.manifest.excluded_rows.get(client, ()))
            ids = {row for t in self.targets if t.clients == (client,) for row in t.samples or ()}
            self.complete &= ids <= {*rows.ids, *own.held_out.ids}
            kept = sample(rows, 0) if leaves else rows.without(ids, classes)
            gone.append(sample(rows.without(kept.ids.tolist()), MOST_ROWS))
            if kept:
                self.retained[client] = sample(kept, max(1, MOST_ROWS // len(clients)))
                held_out.append(own.held_out)
        self.forgotten = sample(joined(gone), MOST_ROWS) or None
        self.test = sample(source.test(brief.data) or joined(held_out), 5 * MOST_ROWS)
        if not self.test:
            raise Refused(
                "there are no test rows to measure on. Train with data.test, or with data.test-share above 0."
            )
        self._model, self._few = rebuild(brief), sample(self.test, CURVE_ROWS)

    def curve(self, folder: RunFolder) -> Curve:
        """From a run's log, where it is whole."""
        log = RoundLog(folder)
        whole = folder.settings.strategy != "purge" and log.oldest == 1
        return [self._accuracy(log, number) for number in range(log.rounds + 1)] if whole else []

    def tracing(self, curve: Curve) -> Callable[[RunFolder], None]:
        """Fills `curve` in as a run that keeps no log trains."""

        def watch(folder: RunFolder) -> None:
            if folder.settings.strategy != "purge":
                curve.append(self._accuracy(RoundLog(folder), len(curve)))

        return watch

    def _accuracy(self, log: RoundLog, number: int) -> float:
        state.load(self._model, log.checkpoint(number).weights, log.layout)
        return accuracy(self._model, self._few)

    def exam(self, before: nn.Module | None) -> Exam:
        settings = self.folder.settings
        story = scenario(settings, self.folder.brief.data)
        aimed = any(settings.scenario.client in (t.clients or ()) for t in self.targets)
        unseen = story.taught(self.test) if aimed else self.test
        if self.forgotten:  # or else the attack would be telling classes apart, not members
            unseen = unseen.without((), set(unseen.y.tolist()).difference(self.forgotten.y.tolist()))
        lr = settings.local.lr if settings.local.optimizer == "sgd" else 0.05
        return Exam(
            self.test, self.retained, self.forgotten, sample(unseen, MOST_ROWS), story.probe(self.test), before, lr
        )
