"""The strategy that averages clients' updates over rounds, and logs them so that they can be taken back."""

import logging
import statistics
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedunlearn import compute, limits, plugins
from fedunlearn.draws import seed_for
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.conditions import Conditions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.manifest import Brief, Manifest
from fedunlearn.ledger.rounds import Round, RoundLog, Share
from fedunlearn.lmcleaner.propagation import Point
from fedunlearn.messages import NO_ROWS, Evaluate, Evaluated, Train, Trained
from fedunlearn.models import state
from fedunlearn.models.building import build, rebuild, rebuild_as_started
from fedunlearn.rules import server_rule
from strategies import calls, sampling
from strategies.base import RunStrategy
from strategies.calls import NoClientAnswered
from strategies.publishing import publish

logger = logging.getLogger("fedunlearn")

HOPELESS_LOSS = 1e6
"""A median loss that no healthy training reaches."""
FAILED_ROUNDS = 3
"""How many rounds in a row may lose all of a partial cohort before training stops."""


@dataclass(frozen=True)
class Writing:
    number: int
    end: Point
    published: Future[None]


class Averaging(RunStrategy):
    """Its ArrayRecords hold one array, `weights`: the flat vector of the run's layout."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.log = RoundLog(folder, compute.device(folder.settings))
        self._start = Point(torch.empty(0))
        self._asked: list[str] = []
        self._latest: Round | None = None
        self._failed_rounds = 0
        self._picked: list[str] = []
        self._chosen: Collection[str] | None = None
        self._said: dict[str, str] = {}
        self._writer = ThreadPoolExecutor(1, "round log")
        self._writing: Writing | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._start = Point(_weights(arrays).to(self.log.device), self._start.state)
        again, standing = server_round <= self.log.rounds, self.folder.standing()
        self._picked = [client for client in self._participants(server_round) if client in standing.retained]
        self._asked = self._picked if again else [client for client in self._picked if client in standing.eligible]
        task = Train(
            round=server_round,
            again=again,
            epochs=config.get("epochs"),
            weights=self._start.weights,
        )
        return calls.instructions(self.folder, dict.fromkeys(self._asked, task))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        again = server_round <= self.log.rounds
        answers = calls.answers(self.folder, self._asked, replies, Trained, self._check_shape, again)
        if again:
            calls.explain(answers)
        cohort = {client: Share(reply.rows, reply.loss) for client, reply in answers.usable.items()}
        updates = compute.empty((len(cohort), self.log.layout.size), self.log.device)
        for update, reply in zip(updates, answers.usable.values(), strict=True):
            torch.sub(reply.weights.to(self.log.device), self._start.weights, out=update)
        end = server_rule(self.log.settings, self.log.layout, [share.rows for share in cohort.values()])(
            self._start, updates
        )
        # A client whose rows have all been forgotten has nothing to add, and has not failed.
        standing = self.folder.standing()
        emptied = answers.dropped if standing.omitted_classes else standing.omitted_rows
        dropped = {c: reason for c, reason in answers.dropped.items() if not (c in emptied and NO_ROWS in reason)}
        absent = frozenset(self._picked).difference(cohort, answers.dropped).union(dropped)
        conditions = replace(calls.conditions(answers.usable), absent=absent)
        self._start, self._latest = end, Round(server_round, cohort, updates, end, dropped, conditions)
        self._said = {client: answers.said[client] for client in dropped}
        return _arrays(end), MetricRecord({"clients": len(cohort), "dropped": len(dropped)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._asked = sorted(self.folder.standing().eligible)
        return calls.instructions(self.folder, dict.fromkeys(self._asked, Evaluate(weights=_weights(arrays))))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        scores = calls.answers(self.folder, self._asked, replies, Evaluated).usable.values()
        rows = sum(score.rows for score in scores)
        return MetricRecord({"accuracy": sum(min(s.correct, s.rows) for s in scores) / rows}) if rows else None

    def summary(self) -> None:
        settings = self.folder.settings
        logger.info(
            "%s, picking %g of %d clients",
            settings.strategy,
            settings.fraction,
            len(self.folder.manifest.clients),
        )

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        settings = manifest.brief.settings
        cohort, size = sampling.cohort_size(len(manifest.clients), settings.fraction), manifest.brief.layout.size
        what = f"a round of {cohort:,} clients with {size:,} values each"
        limits.require_memory(
            2 * 4 * min(cohort, len(manifest.clients) - len(manifest.empty)) * size,
            what,
            "Lower fraction, or train fewer parameters.",
        )
        _load_functions(manifest.brief)
        if settings.local.train and (settings.local.loss or settings.strategy == "fedprox"):
            raise Refused("local.train does the whole of local training, so put the loss and any proximal term in it.")

    @classmethod
    def check_code(cls, brief: Brief) -> None:
        rebuild_as_started(brief)
        _load_functions(brief)

    def prepare(self) -> None:
        if self.folder.store.get("checkpoint", 0) is None:
            publish(self.folder, self.log.stage_start(*self.initial()))

    def initial(self) -> tuple[Point, dict[str, torch.Tensor]]:
        """Where training starts, and the tensors that never train."""
        brief, layout = self.folder.brief, self.log.layout
        tensors = start = rebuild(brief).state_dict()
        if other := brief.settings.init_seed:  # frozen tensors stay, as clients build their own from `seed`
            start = build(
                brief.settings.model, brief.data, brief.home, seed_for(brief.settings.seed, other)
            ).state_dict()
        return Point(state.flatten(start, layout).to(self.log.device)), state.frozen(tensors, layout)

    def progress(self) -> tuple[int, int]:
        return self._writing.number if self._writing else self.log.rounds, self.folder.settings.rounds

    def room_needed(self) -> int:
        """An erasure writes the new log before it deletes the old, so the whole counts once more."""
        settings, log = self.folder.settings, self.log
        cohort = sampling.cohort_size(len(self.folder.standing().eligible), settings.fraction)
        return log.round_bytes(cohort) * (2 * log.kept(settings.rounds) - log.kept(log.rounds))

    def advance(self, grid: Grid) -> None:
        """The round is written while the clients train the next."""
        previous = self.progress()[0]
        try:
            done = self.run_round(
                grid, previous + 1, self._writing.end if self._writing else self.log.checkpoint(previous)
            )
        finally:
            self.settle()
        self._check_health(done)
        self._writing = Writing(done.number, done.end, self._writer.submit(self._write, done))

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._writer.shutdown()
            self._writer = ThreadPoolExecutor(1, "round log")  # it has no thread until it has work

    def reread(self) -> None:
        self.log = RoundLog(self.folder, self.log.device)

    def conditions(self) -> Conditions:
        return Conditions.joined(self.log.conditions())

    def settle(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.published.result()

    def _write(self, done: Round) -> None:
        publish(self.folder, self.log.stage(done, exact=self.log.is_exact(done.number - 1)))
        self.log.trim()

    def held_out_accuracy(self, grid: Grid) -> float | None:
        number = self.log.rounds
        messages = self.configure_evaluate(number, _arrays(self.log.checkpoint(number)), ConfigRecord(), grid)
        metrics = self.aggregate_evaluate(number, grid.send_and_receive(messages, timeout=self.folder.settings.timeout))
        return accuracy if metrics and isinstance(accuracy := metrics["accuracy"], float) else None

    def run_round(
        self, grid: Grid, number: int, start: Point, epochs: float | None = None, clients: Collection[str] | None = None
    ) -> Round:
        """Train a new round, or a logged one again, without storing anything.

        A logged round is run by `clients`, or else by all who answered in it.
        """
        self._start, self._chosen = start, clients
        messages = self.configure_train(
            number, _arrays(start), ConfigRecord({"epochs": epochs} if epochs else {}), grid
        )
        self.aggregate_train(number, grid.send_and_receive(messages, timeout=self.folder.settings.timeout))
        done, self._latest = self._latest, None
        assert done is not None
        return done

    def _participants(self, number: int) -> list[str]:
        if number <= self.log.rounds:
            return sorted(self.log.cohort(number) if self._chosen is None else self._chosen)
        return sampling.pick(
            self.folder.manifest.clients, self.folder.settings.fraction, self.folder.settings.seed, number
        )

    def _check_shape(self, reply: Trained) -> None:
        if reply.weights.shape != (self.log.layout.size,) or reply.weights.dtype != torch.float32:
            raise ValueError(
                f"weights: {reply.weights.dtype} of shape {tuple(reply.weights.shape)}, "
                f"not float32 of shape ({self.log.layout.size},)"
            )

    def _check_health(self, done: Round) -> None:
        kept = f"The run is kept as it was after round {done.number - 1}."
        if done.cohort:
            self._failed_rounds = 0
            if statistics.median_low(share.loss or 0 for share in done.cohort.values()) > HOPELESS_LOSS:
                raise FedUnlearnError(f"the loss diverged in round {done.number}; try a lower local.lr. {kept}")
        elif done.dropped:
            self._failed_rounds += 1
            if self._failed_rounds >= FAILED_ROUNDS or self.folder.standing().eligible <= done.dropped.keys():
                raise NoClientAnswered(
                    f"every client failed in round {done.number}: {calls.first_reason(self._said)}. {kept}"
                )
        if done.dropped:
            logger.warning("Round %d went on without %s.", done.number, calls.first_reason(self._said))


def _load_functions(brief: Brief) -> None:
    for name in filter(None, (brief.settings.local.loss, brief.settings.local.train)):
        plugins.load(name, brief.home)


def _arrays(point: Point) -> ArrayRecord:
    return ArrayRecord({"weights": Array(point.weights)})


def _weights(arrays: ArrayRecord) -> torch.Tensor:
    return torch.from_numpy(arrays["weights"].numpy())
