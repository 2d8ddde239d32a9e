"""The rounds of a wrapped run, as an erasure runs them again: by the app's own strategy and its own clients."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, RecordDict

from fedunlearn.core import whole_state
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.layout import Layout
from fedunlearn.core.messages import Assignment, Body, Locate, Located, Results, Train, Trained
from fedunlearn.core.omitted import RowNames
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.flower.records import arrays_of
from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.app import App
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import Round
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RerunFindings
from fedunlearn.strategies.calls import Call, ClientsOffline
from fedunlearn.strategies.qualifications import names
from fedunlearn.strategies.replay import copies, noise, replies
from fedunlearn.strategies.replay.nodes import AppNodes, read
from fedunlearn.strategies.replay.noise import ExtraNoise
from fedunlearn.strategies.replay.replay import CHANGES, Replay
from fedunlearn.strategies.replay.replies import Exchange, Reply
from fedunlearn.strategies.replay.reproducing import Reproduction
from fedunlearn.system.generators import privately_seeded

NEEDS_THE_APP = "the app's own strategy or clients must run for this. Start the app again, or ask with `--app FOLDER`."
HIDDEN = (
    "A logged round gave other replies from {} when it was run again, and chance does not explain that. State outside "
    "`Context.state` may still hold the target; or else the app's data, code or hardware has changed."
)
RANDOM = (
    "Training at {} draws random numbers that the app does not seed, so a fresh run would give other bytes. If they "
    "are privacy noise, each round that was run again adds to its cost."
)
UNCHECKED = "No client could be checked for state that it keeps outside `Context.state`."
OWN_MESSAGES = (
    "The app's loop also sends messages of its own. Whatever it learnt from the target by them is not erased."
)
OWN_CHANGES = "The app's loop changed the config between rounds. Those changes were repeated as they were first made."
ROUNDED = "The strategy's state before the first round that was run again was rebuilt from a log in 8 bits."


class AppStrategy(Averaging):
    """It trains nothing new: the app's own loop does. `first` is the app's strategy as it was before round 1."""

    def __init__(self, folder: RunFolder, first: Any = None, nodes: AppNodes | None = None, live: Any = None) -> None:
        super().__init__(folder)
        self.nodes, self._first, self._live = nodes or AppNodes(folder), first, live
        self.last_replay: Replay | None = None
        self.begin_request()

    @property
    def app(self) -> App:
        app = App.of(self.folder)
        assert app
        return app

    @property
    def has_momentum(self) -> bool:
        return any(call.arguments.get(name) for call in self.app.strategy for name in ("server_momentum", "beta_1"))

    @property
    def needs_only_sums(self) -> bool:
        return False

    def arrays(self, state: TrainState) -> ArrayRecord:
        return arrays_of(whole_state.unpack(state, self.log.layout, self.app.array_names))

    def new_replay(self) -> Replay:
        app = self.app
        if self._first is None and not app.stock:
            raise ClientsOffline(NEEDS_THE_APP)
        if self._first is None and app.stock:
            allow_messages()
            self._first = copies.build(app.stock, self.arrays(self.log.checkpoint(0)))
        return Replay(self._first, app, self.log, self.nodes)

    def depends_on_chance(self) -> bool:
        """Say whether the strategy's random numbers reach the model. It may draw them only to build a network."""
        self.flush()
        ends = []
        for replay in (self.new_replay(), self.new_replay()):
            copies.reseed(replay.strategy)
            with privately_seeded():
                replay.seek(self.log.rounds)
            ends.append(replay.end)
        return not (ends[0] and ends[1] and ends[0].weights.equal(ends[1].weights))

    def rewind(self) -> None:
        self.last_replay = None

    def retrains_from(self, clean: int) -> int:
        """Go back to the start, where the clients had no state, and the strategy's is known exactly."""
        return clean if clean == self.log.rounds else 0

    def begin_request(self) -> None:
        self.last_replay, self._checked, self._noise = None, Reproduction(), ExtraNoise(self.folder)

    def collect(
        self,
        number: int,
        start: TrainState,
        epochs: float | None = None,
        clients: Collection[str] | None = None,
        for_the_log: bool = False,
    ) -> Call[Round]:
        def with_own_updates(done: Round) -> Round:
            """Use the differences that were taken in the arrays' own precision."""
            updates = [self._real[client][1].update for client in done.cohort]
            return replace(done, updates=torch.stack(updates)) if updates else done

        if not self.nodes.names:
            raise ClientsOffline(NEEDS_THE_APP)
        self._at(number, start, clients or (), asking=True)
        return super().collect(number, start, epochs, clients).then(with_own_updates)

    def aggregate(self, start: TrainState, done: Round) -> Round:
        replay, layout = self._at(done.number, start, (), asking=False), self.log.layout
        logged, tensors, exchange = replay.logged(done.number), replay.tensors(start), Exchange()
        updates, contents = dict(zip(done.cohort, done.updates, strict=True)), dict[str, RecordDict | None]()
        for client in dict.fromkeys([*logged.answered, *updates, *done.failed]):
            content, real = self._real.get(client, (None, None))
            if client in updates and real and real.update.equal(updates[client]):
                exchange.answered[client], contents[client] = real.rest, content
            elif client in updates and (rest := logged.answered[client]):
                self._all_real = False
                _keep_variances_positive(updates[client], start, layout)
                exchange.answered[client], contents[client] = rest, replies.join(rest, updates[client], tensors, layout)
            elif client in (replay.messages or ()) and (client in done.failed or not (real or logged.answered[client])):
                exchange.answered[client] = contents[client] = None
        exchange.sent = {c: replies.settings_of(m) for c, m in self._messages().items()}
        noisy = self.app.adds_noise
        with privately_seeded() if noisy else nullcontext():
            end = replay.aggregate(contents)
        self._noise.count(noisy and bool(updates))
        replay.evaluate(end, bool(self._checked.runs), lineage=replay.lineage)
        return replace(done, end=end, exchange=exchange.to_bytes())

    def train(self, clients: Collection[str]) -> Results:
        """Have clients run the round in hand."""
        replay = self.last_replay
        assert replay and replay.messages is not None
        self._all_real &= set(clients) >= self._cohort
        self._check_clients()
        messages, number, tensors = self._messages(), replay.number + 1, replay.tensors(self._start)
        self._noise.count(self.app.clients_add_noise and not self.app.adds_noise)
        results: dict[str, Body | Failure] = {}
        for client, reply in self.nodes.send({c: messages[c] for c in clients}, number, lineage=replay.lineage).items():
            try:
                content, _ = read(reply)
                own = replies.split(content, tensors, self.log.layout, copies.weight_key(replay.strategy))
                self._real[client] = content, own
                results[client] = Trained(weights=self._start.weights, rows=own.stats.rows, loss=own.stats.loss)
            except Failure as failure:
                results[client] = failure
        return results

    def check_rows(self, client: str, ids: RowNames) -> Located | Failure:
        """Have a client confirm record ids. It shows its rows only when it trains, so it runs a round for this."""
        replay = self.new_replay()
        message = replay.configure(self.log.checkpoint(0), [client])
        self._noise.count(self.app.clients_add_noise)
        try:
            read(self.nodes.send(message, 1, lineage=replay.lineage, named=ids.rows)[client])
        except Failure as failure:
            if failure.cause is not Cause.NO_ROWS:
                return failure
        return Located(rows=len(ids.rows), trained_rows=len(ids.rows))

    def findings(self) -> RerunFindings:
        if not self.last_replay:
            return RerunFindings()
        app, checked, asked = self.app, self._checked, bool(self._checked.runs or self._real)
        doubts = [HIDDEN.format(names(checked.unexplained))] if checked.unexplained else []
        doubts += [UNCHECKED] * (asked and not (checked.same or checked.random or checked.unexplained))
        doubts += [OWN_MESSAGES] * app.sends_own_messages
        doubts += [ROUNDED] * (self._all_real and self._from > 1 and self.log.settings.log.precision == "int8")
        cost, remarks = self._noise.cost(self._first, self.log.rounds), list[str]()
        remarks += [RANDOM.format(names(checked.random))] if checked.random else []
        remarks += [OWN_CHANGES] * any(not record.key.endswith("/1") for record in self.folder.store.all(CHANGES))
        remarks += [noise.describe(cost)] if cost else []
        rows = [self.log.cohort(number) for number in range(1, self.log.rounds + 1)]
        size = {client: stats.rows for cohort in rows for client, stats in cohort.items()}
        retained = self.folder.exclusions().retained
        retraining = sum(stats.rows for cohort in rows for client, stats in cohort.items() if client in retained)
        renewed = self._all_real and self._from == 1
        return RerunFindings(
            exact=not doubts,
            qualifications=[*doubts, *remarks],
            details={"clients_checked": len(checked.runs)} | ({"privacy": cost} if cost else {}),
            staged=[app.model_copy(update={"lineage": self.last_replay.lineage}).stage(self.folder)] if renewed else [],
            client_work=sum(size[client] * runs for client, runs in checked.runs.items()) / max(1, retraining),
        )

    def _at(self, number: int, start: TrainState, more: Collection[str], asking: bool) -> Replay:
        """Bring a copy of the strategy to the start of a round, and have it address the round's retained clients."""
        replay = self.last_replay
        if replay is None or replay.number != number - 1:
            self.last_replay = replay = self.new_replay()
            replay.seek(number - 1, evaluate=asking)
            self._from, self._all_real = number, True
            if self.app.adds_noise:
                copies.reseed(replay.strategy)
                for ours, live in zip(copies.chain(replay.strategy), copies.chain(self._live), strict=False):
                    vars(ours).update({"accountant": live.accountant} if hasattr(live, "accountant") else {})
        if replay.messages is None:
            retained, self._start = self.folder.exclusions().retained, start
            self._cohort = retained.intersection(self.log.cohort(number))
            self._real: dict[str, tuple[RecordDict, Reply]] = {}
            addressed = dict.fromkeys([*replay.logged(number).sent, *self.log.cohort(number), *sorted(more)])
            replay.configure(start, [client for client in addressed if client in retained])
        return replay

    def _messages(self) -> dict[str, Message]:
        """Give the strategy's new messages while this is retraining, and otherwise the logged configs."""
        assert self.last_replay
        return self.last_replay.messages or {} if self._all_real else self.last_replay.as_logged()

    def _check_clients(self) -> None:
        """Check all of a logged round's clients before an exact result, and otherwise one."""
        releases = self._checked.check(self.log, self.nodes, self.new_replay, everyone=self._all_real)
        if self.app.clients_add_noise:
            self._noise.count(releases)
            if seeded := self._checked.same:
                raise FedUnlearnError(
                    f"the noise of {names(seeded)} is seeded by the app, so a round that was run again would reuse it "
                    "at other weights, and the two replies would reveal the data. Leave NumPy's generator unseeded."
                )


def _keep_variances_positive(update: torch.Tensor, start: TrainState, layout: Layout) -> None:
    """Clip a shifted update in place."""
    for span in (layout.spans[spec] for spec in layout.statistics if spec.names[0].endswith("running_var")):
        update[span].clamp_(min=-0.999 * start.weights[span])


class AppBackend(Backend):
    """Carries the server's tasks as the app's own messages. Its clients can train, and do nothing else."""

    def __init__(self, strategy: AppStrategy) -> None:
        self._strategy = strategy

    def online(self) -> Collection[str]:
        return self._strategy.nodes.online()

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        if isinstance(task := assignments[0].task, Locate):
            return {given.client: self._strategy.check_rows(given.client, task.names) for given in assignments}
        return self._strategy.train([given.client for given in assignments]) if isinstance(task, Train) else {}
