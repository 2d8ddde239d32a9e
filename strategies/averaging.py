"""The strategy that averages clients' updates over rounds, and logs them so that they can be taken back."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from fedunlearn.core import state_dicts
from fedunlearn.core.failures import Cause, first_reason
from fedunlearn.core.messages import Evaluate, Train, Trained
from fedunlearn.core.seeding import seed_for
from fedunlearn.core.tensors import empty
from fedunlearn.core.trajectory import ClientStats, TrainState
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.methods.aggregators import has_momentum, trimmed_share
from fedunlearn.methods.dp_sgd import TrainPrivately
from fedunlearn.methods.table import STRATEGIES
from fedunlearn.models.building import build, rebuild, rebuild_as_started
from fedunlearn.models.validation import check_private
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.standalone import resources
from fedunlearn.storage import disk
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.rounds import Round, RoundLog
from fedunlearn.storage.update_writer import UpdateWriter, Written
from fedunlearn.strategies import calls, sampling
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RerunFindings, RunStrategy
from fedunlearn.strategies.calls import Answers, Call, NoClientAnswered, Withdrawn
from fedunlearn.strategies.publishing import publish
from fedunlearn.strategies.spending import Spending, with_later_rounds
from fedunlearn.system import compute, plugins
from fedunlearn.system.background import Background
from fedunlearn.system.console import logger

HOPELESS_LOSS = 1e6
"""A median loss that no healthy training reaches."""
FAILED_ROUNDS = 3
"""How many rounds in a row may lose all of a partial cohort before training stops."""


class Averaging(RunStrategy):
    """Trains in rounds under a server rule. Each round is written while the clients train the next."""

    repeats_a_run = False
    """Whether its new rounds are another run's, so that rows take part only from the round in which they came there."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.log = RoundLog(folder, compute.device(folder.settings))
        self._failed_rounds, self._writer = 0, Background()
        self._spending = Spending(folder)
        self._unwritten: tuple[int, TrainState] | None = None
        """The number and the end of the round that is being written."""

    @property
    def has_momentum(self) -> bool:
        return has_momentum(self.folder.settings.strategy, self.folder.settings.server)

    @property
    def needs_only_sums(self) -> bool:
        """Whether the server's rule can do without the single updates, so that they need never be held together."""
        return trimmed_share(self.folder.settings.strategy, self.folder.settings.server) is None

    def round(
        self,
        number: int,
        start: TrainState,
        epochs: float | None = None,
        clients: Collection[str] | None = None,
        for_the_log: bool = False,
    ) -> Call[Round]:
        """Prepare a new round, or a logged one again. It publishes nothing.

        A logged round is run by `clients`, or else by all who answered in it.
        """
        call = self.collect(number, start, epochs, clients, for_the_log)
        if self.folder.settings.privacy.noise and number <= self.log.rounds:
            call = with_later_rounds(call, self.log)
        return call.then(partial(self.aggregate, start))

    def pick(self, number: int) -> Collection[str]:
        """Draw a new round's clients."""
        settings = self.folder.settings
        return sampling.pick(self.folder.manifest.clients, settings.fraction, settings.seed, number)

    def rewind(self) -> None:
        """Get ready for a new pass over logged rounds."""

    def retrains_from(self, clean: int) -> int:
        """Name the checkpoint that retraining must start from, given the last that the target had no part in."""
        return clean

    def viewing(self, folder: RunFolder) -> Self:
        other = super().viewing(folder)
        other._spending = self._spending
        return other

    def begin_request(self) -> None:
        self._spending = Spending(self.folder)

    def findings(self) -> RerunFindings:
        return self._spending.findings()

    def aggregate(self, start: TrainState, done: Round) -> Round:
        """Give a round the end that its updates lead to. One with nobody in it changes nothing."""
        return replace(done, end=self.log.step(start, self.log.change(done)) if done.cohort else start)

    def collect(
        self,
        number: int,
        start: TrainState,
        epochs: float | None = None,
        clients: Collection[str] | None = None,
        for_the_log: bool = False,
    ) -> Call[Round]:
        """Prepare the clients' part of a round. It still ends where it started.

        Updates that are `for_the_log` go straight to its files, where the server's rule allows.
        """
        folder, log, settings = self.folder, self.log, self.folder.settings
        again, exclusions = number <= log.rounds, folder.exclusions()
        if not again:
            clients = self.pick(number)
        picked = exclusions.retained.intersection(log.cohort(number) if clients is None else clients)
        asked = sorted(picked if again else picked & exclusions.eligible)
        writer = log.writer(number, asked) if for_the_log and self.needs_only_sums else None

        def check(reply: Trained) -> None:
            if not (writer and writer.clients):  # or else the workers have checked it, and kept its weights
                self._check_shape(reply)

        def gather(answers: Answers[Trained]) -> Round:
            replies = (answers.explained() if again else answers).usable
            self._spending.record(answers, again)
            if writer and (withdrawn := writer.clients.difference(replies)):
                writer.discard()
                raise Withdrawn(withdrawn)
            cohort = {client: ClientStats(reply.rows, reply.loss) for client, reply in replies.items()}
            updates, written = self._updates(start, replies, writer)
            # A client whose rows have all been forgotten has nothing to add, and has not failed.
            now = folder.exclusions()
            emptied = answers.failed if now.omitted_classes else now.omitted_rows
            failed = {c: why for c, why in answers.failed.items() if not (c in emptied and why.cause is Cause.NO_ROWS)}
            absent = picked.difference(cohort, answers.failed).union(failed)
            conditions = replace(calls.conditions(replies), absent=absent)
            return Round(number, cohort, updates, start, failed, conditions, written=written)

        kind = TrainPrivately if settings.privacy.noise else Train
        task = kind(round=number, again=again or self.repeats_a_run, epochs=epochs, weights=start.weights)
        return replace(calls.call(folder, dict.fromkeys(asked, task), check), writer=writer).then(gather)

    def _updates(
        self, start: TrainState, replies: Mapping[str, Trained], writer: UpdateWriter | None
    ) -> tuple[Tensor, Written | None]:
        device, weights = self.log.device, start.weights.to(self.log.device)
        updates = empty((0 if writer else len(replies), len(weights)), device)
        for position, (client, reply) in enumerate(replies.items()):
            if not writer:
                torch.sub(reply.weights.to(device), weights, out=updates[position])
            elif client not in writer.clients:
                writer.add([client], [reply.rows], (reply.weights.to(device) - weights)[None])
        return updates, writer.close() if writer else None

    def training(self, backend: Backend | None) -> Call[None]:
        previous, start = self._unwritten or (self.log.rounds, self.log.checkpoint(self.log.rounds))
        return self.round(previous + 1, start, for_the_log=True).then(self._keep_if_healthy)

    def evaluation(self) -> Call[dict[str, float]]:
        task = Evaluate(weights=self.log.checkpoint(self.log.rounds).weights)
        return self._pooled(dict.fromkeys(sorted(self.folder.exclusions().eligible), task))

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        settings = manifest.config.settings
        cohort, size = sampling.cohort_size(len(manifest.clients), settings.fraction), manifest.config.layout.size
        what = f"a round of {cohort:,} clients with {size:,} values each"
        if manifest.deployed or trimmed_share(settings.strategy, settings.server) is not None:
            needed = 2 * 4 * min(cohort, len(manifest.clients) - len(manifest.empty)) * size
            resources.require_memory(needed, what, "Lower fraction, or train fewer parameters.")
        _load_functions(manifest.config)
        if manifest.excluded_transfer_rows:
            own = " or ".join(f'"{name}"' for name in STRATEGIES)
            raise Refused(f"exclude-transfer-rows needs strategy = {own}: no other has transfer rows.")
        if settings.privacy.noise:
            check_private(settings.model.name, rebuild(manifest.config), manifest.config.layout)
        if settings.local.train and (settings.local.loss or settings.strategy == "fedprox"):
            raise Refused("local.train does the whole of local training, so put the loss and any proximal term in it.")

    @classmethod
    def check_code(cls, config: RunConfig) -> None:
        rebuild_as_started(config)
        _load_functions(config)

    def prepare(self) -> None:
        if self.folder.store.get("checkpoint", 0) is None:
            publish(self.folder, self.log.stage_start(*self.initial()))

    def initial(self) -> tuple[TrainState, dict[str, Tensor]]:
        """Build the state that training starts from, and the tensors that never train."""
        config, layout = self.folder.config, self.log.layout
        tensors = start = rebuild(config).state_dict()
        if other := config.settings.init_seed:  # frozen tensors stay, as clients build their own from `seed`
            seed = seed_for(config.settings.seed, other)
            start = build(config.settings.model, config.data, config.home, seed).state_dict()
        return TrainState(state_dicts.to_vector(start, layout).to(self.log.device)), state_dicts.frozen(tensors, layout)

    def progress(self) -> tuple[int, int]:
        return self._unwritten[0] if self._unwritten else self.log.rounds, self.folder.settings.rounds

    def room_needed(self) -> int:
        """Estimate the disk needed. An erasure writes the new log before it deletes the old, so that counts twice."""
        settings, log = self.folder.settings, self.log
        cohort = sampling.cohort_size(len(self.folder.exclusions().eligible), settings.fraction)
        return log.round_bytes(cohort) * (2 * log.kept(settings.rounds) - log.kept(log.rounds))

    def reread(self) -> None:
        self.log = RoundLog(self.folder, self.log.device)

    def conditions(self) -> Conditions:
        return Conditions.joined(self.log.conditions())

    def flush(self) -> None:
        self._unwritten = None
        self._writer.wait()

    def keep(self, done: Round) -> None:
        """Start writing a new round to the log."""
        self.flush()
        self._unwritten = done.number, done.end
        self._writer.submit(self._write, done)

    def _keep_if_healthy(self, done: Round) -> None:
        try:
            self._check_health(done)
        except FedUnlearnError:
            if done.written:
                self.log.discard(done.written)
            raise
        self.keep(done)

    def _write(self, done: Round) -> None:
        staged = self.log.stage(done, exact=self.log.is_exact(done.number - 1))
        publish(self.folder, staged)
        for artefact in (item.artefact for item in staged):
            if artefact.file and artefact.kind != "checkpoint":  # only an erasure will read the updates
                disk.uncache(self.folder.store.folder / artefact.file)
        if self.log.oldest > 1:
            with self.folder.changing():
                expired = self.log.trim()
            self.folder.store.delete_unnamed(expired)  # workers are writing the next round's files

    def _check_shape(self, reply: Trained) -> None:
        if reply.weights.shape != (self.log.layout.size,) or reply.weights.dtype != torch.float32:
            found = f"{reply.weights.dtype} of shape {tuple(reply.weights.shape)}"
            raise ValueError(f"weights: {found}, not float32 of shape ({self.log.layout.size},)")

    def _check_health(self, done: Round) -> None:
        kept = f"The run is kept as it was after round {done.number - 1}."
        if done.cohort:
            self._failed_rounds = 0
            if statistics.median_low(stats.loss or 0 for stats in done.cohort.values()) > HOPELESS_LOSS:
                raise FedUnlearnError(f"the loss diverged in round {done.number}; try a lower local.lr. {kept}")
        elif done.failed:
            self._failed_rounds += 1
            if self._failed_rounds >= FAILED_ROUNDS or self.folder.exclusions().eligible <= done.failed.keys():
                raise NoClientAnswered(
                    f"every client failed in round {done.number}: {first_reason(done.failed, quote=True)}. {kept}"
                )
        if done.failed:
            logger.warning("Round %d went on without %s.", done.number, first_reason(done.failed, quote=True))


def _load_functions(config: RunConfig) -> None:
    for name in filter(None, (config.settings.local.loss, config.settings.local.train)):
        plugins.load(name, config.home)
