"""A wrapped app while it runs. Its own loop calls its strategy, and each call passes through here."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedunlearn.errors import Refused
from fedunlearn.flower.records import tensors_of, to_json
from fedunlearn.flower.unpublished import frames, older_api
from fedunlearn.flower.view import NodeView
from fedunlearn.hooks import couriers
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.service.listener import listening
from fedunlearn.storage.app import RUN_VARIABLE
from fedunlearn.storage.request import Request
from fedunlearn.strategies import starting
from fedunlearn.strategies.admission import Admission
from fedunlearn.strategies.loop import Loop
from fedunlearn.strategies.replay import aggregation, copies
from fedunlearn.strategies.replay.nodes import AppNodes
from fedunlearn.strategies.replay.replay import CHANGES, Replay
from fedunlearn.strategies.replay.strategy import AppBackend, AppStrategy
from fedunlearn.strategies.wrapped import opening
from fedunlearn.strategies.wrapped.recording import Recording, addressed, heard
from fedunlearn.system.console import event, logger
from fedunlearn.system.generators import privately_seeded

OnErasure = Callable[[ArrayRecord, Request], object]
TOLD = "requests told"
"""The ledger's fact that lists the requests which the app has heard of."""
OWN_STEP = (
    "the app's loop changed the model between rounds {} and {}, and an erasure could not repeat that. Move that step "
    "into the strategy's aggregation."
)

_first_states: WeakKeyDictionary[Any, tuple[str, Any]] = WeakKeyDictionary()
"""A run's id and a strategy's state before it, for a strategy object that is started on that run again."""
_open: dict[Path, Session] = {}


@dataclass(frozen=True)
class Wrapping:
    """The arguments of `wrap`."""

    out: Path
    settings: Mapping[str, Any]
    on_erasure: OnErasure | None


class Session:
    def __init__(self, strategy: Any, wrapping: Wrapping, grid: Any, rounds: int, timeout: float | None) -> None:
        if folder := os.environ.get(RUN_VARIABLE):  # `fedunlearn forget --app` has started the app, for one request
            wrapping = replace(wrapping, out=Path(folder), settings={**wrapping.settings, "serve": None})
        self._strategy, self._wrapping, self.out = strategy, wrapping, wrapping.out.resolve()
        if earlier := _open.get(self.out):
            earlier.close()
        self._wanted = opening.experiment(self.out, wrapping.settings, rounds, timeout)
        self._stack, self._stop = ExitStack(), threading.Event()
        self._serving = threading.Thread(target=self._keep_serving, name="requests", daemon=True)
        self._configs: dict[str, ConfigRecord] = {}
        self._left: dict[str, dict[str, Any]] = {"train": {}, "evaluate": {}}
        """Each config as the strategy left it."""
        self._own_messages, self._evaluating = False, dict[str, Message]()
        self._returned: Mapping[str, Any] | None = None
        """The arrays that the app's loop was last given."""
        self.nodes: AppNodes | None = None
        self.on_change: Callable[[ArrayRecord], None] = lambda arrays: None
        self.rounds, self.resumed, self.number = rounds, 0, 0
        """The rounds that are planned, that the log had at the start, and that the loop has been through."""
        with ExitStack() as stack:
            self._listener = stack.enter_context(listening(self._wanted.settings))
            self._names = opening.await_nodes(self.out, grid, strategy, self._wanted.settings.timeout)
            self._stack, _open[self.out] = stack.pop_all(), self

    def grid(self) -> NodeView:
        """Make the grid that the app's own loop gets."""

        def note(message: Message) -> None:
            ours = (*(self._recording.sent.values() if self.number > self.resumed else ()), *self._evaluating.values())
            self._own_messages |= not any(message is sent for sent in ours)

        barred = opening.barred(self.out)
        return NodeView(
            self._names.grid,
            lambda: (
                self.nodes.view().nodes()
                if self.nodes
                else [n for c, n in self._names.online().items() if c not in barred]
            ),
            lambda: self.nodes.view().stand_ins() if self.nodes else (),
            on_send=note,
        )

    def is_new(self, number: int) -> bool:
        """Say whether the app's loop has the model of this round, and is not just passing through the log."""
        return number >= self.resumed

    def open(self, arrays: ArrayRecord | None, config: ConfigRecord) -> None:
        """Take the run, serve whatever is waiting, and bring the strategy to the end of the log."""
        initial = None if arrays is None else tensors_of(arrays)
        self.folder = folder = opening.open_folder(self.out, self._wanted, initial, sorted(self._names.online()))
        hooks = self._stack.enter_context(ExitStack())  # they finish once the lock is free again
        self._stack.enter_context(folder.locked())
        starting.resume(folder, self._wanted)
        hooks.enter_context(couriers.running(folder))
        key = copies.own(self._strategy)[0]
        if _first_states.get(key, ("", None))[0] != folder.config.run:
            _first_states[key] = folder.config.run, copies.duplicate(self._strategy, self._names.grid)
        first, self.nodes = _first_states[key][1], AppNodes(folder, self._names)
        opening.describe(folder, first, initial)
        self._run = AppStrategy(folder, first, self.nodes, self._strategy)
        self._stack.callback(self._run.flush)
        self._loop, self.resumed = Loop(folder, AppBackend(self._run), self._run), self._run.log.rounds
        self.nodes.restarted = self.resumed > 0
        opening.check_start(folder, initial, config)
        self._learn(
            clients_add_noise=any(identity.adds_noise for identity in self._names.identities.values()),
            other_replies=any(name.startswith(older_api.RAW) for name in self._run.app.array_names),
        )
        if self._listener:
            self._stack.enter_context(self._listener.serving(Admission(folder)))
        print(f"The run is in {folder.path}")
        self._state, self._caught_up = self._run.log.checkpoint(self.resumed), not self.resumed
        self._serve()

    def arrays(self) -> ArrayRecord:
        """Give the served model, which the app's loop goes on from."""
        self._returned = dict(arrays := self._run.arrays(self._state))
        return arrays

    def configure_train(self, number: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        if number != self.number + 1:
            raise Refused(f"the app's loop configured round {number} after round {self.number}. Count them from 1.")
        if self.nodes is None:
            self.open(arrays, config)
        assert self.nodes
        self.number, self._configs["train"] = number, config
        if number <= self.resumed:
            return []
        if self._returned is not None and _data(arrays) != _data(self._returned):
            raise Refused(OWN_STEP.format(number - 1, number))
        self._returned = dict(arrays)
        self._recording = Recording(self.nodes, number, self._state, self._configure("train", number, arrays, config))
        return list(self._recording.sent.values())

    def aggregate_train(self, number: int, answers: Iterable[Message]) -> tuple[ArrayRecord | None, Any]:
        if number <= self.resumed:
            if number < self.resumed:
                return None, None
            self._take_configs()
            return self.arrays(), None
        recording, strategy = self._recording, self._strategy
        shown = recording.take(answers, copies.weight_key(strategy))
        # A generator that the app seeds at its start would repeat the noise of the rounds of its last start.
        fresh = privately_seeded() if self.resumed and self._run.app.adds_noise else nullcontext()
        with copies.expecting(strategy, self._most), fresh:
            before = copies.random_state(strategy)
            arrays, metrics = aggregation.train(strategy, number, shown)
            drew = copies.random_state(strategy) != before
        done = recording.result(arrays)
        self._state, self._returned = done.end, self._returned if arrays is None else dict(arrays)
        self._learn(
            adds_noise=drew and bool(copies.attribute(strategy, "noise_multiplier")),
            keeps_state=any(remarks.keeps_state for remarks in recording.remarks.values()),
            other_replies=not all(reply.is_weights for reply in recording.replies.values()),
            sends_own_messages=self._own_messages,
            leave_out_rows=[client for client, remarks in recording.remarks.items() if remarks.leaves_out_rows],
        )
        self._run.keep(done)
        if drew and not self._run.app.adds_noise and (number.bit_count() == 1 or number == self.rounds):
            self._learn(adds_noise=self._run.depends_on_chance())
        return self.arrays() if self._serve() else arrays, metrics

    def configure_evaluate(self, number: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self._configs["evaluate"], self._evaluating = config, {}
        if self.nodes and not self._was_evaluated(number):
            self._evaluating = addressed(self.nodes, self._configure("evaluate", number, arrays, config))
            self.nodes.direct(self._evaluating)
        return list(self._evaluating.values())

    def aggregate_evaluate(self, number: int, answers: Iterable[Message]) -> Any:
        if not self.nodes or self._was_evaluated(number):
            return None
        before = copies.outline(self._strategy)
        replies = [reply for _, reply in heard(self.nodes, self._evaluating, answers)]
        metrics = aggregation.evaluate(self._strategy, number, replies)
        self._learn(learns_from_evaluation=bool(self._evaluating) and copies.outline(self._strategy) != before)
        return metrics

    def finish(self) -> None:
        """End training. With `serve` set, go on taking requests until the ServerApp is stopped."""
        if self.nodes is None:
            raise Refused("the app's loop never called its strategy's `configure_train`, so no round was logged.")
        self._learn(sends_own_messages=self._own_messages)
        self._serve()
        self._run.flush()
        if not self._listener:
            return self.close()
        logger.info("Waiting for requests.", extra=event("waiting"))
        self._serving.start()
        return frames.at_end_of_server_app(self._linger)

    def close(self) -> None:
        self._stop.set()
        if self._serving.is_alive():
            self._serving.join()
        if _open.get(self.out) is self:
            del _open[self.out]
        self._stack.close()

    def _was_evaluated(self, number: int) -> bool:
        """Say whether the strategy has had this round's evaluation, or needs none, as the round is in the log."""
        return number < self.resumed or (number == self.resumed and self._run.app.learns_from_evaluation)

    def _configure(self, kind: str, number: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Have the strategy make its messages, and note how the app's loop has changed their config."""
        assert self.nodes
        left, now = self._left[kind], {name: to_json(value) for name, value in config.items()}
        changes = opening.changes(left, now)
        if number > self.resumed and (changes or self.folder.store.get(CHANGES, f"{kind}/{number}")):
            with self.folder.changing():
                self.folder.store.replace([self.folder.store.stage(CHANGES, f"{kind}/{number}", notes=changes)])
        view = self.nodes.view()
        self._most = view.most
        with copies.expecting(self._strategy, view.most):
            messages = list(getattr(self._strategy, f"configure_{kind}")(number, arrays, config, view))
        self._left[kind] = {name: to_json(value) for name, value in config.items()}
        return messages

    def _learn(self, leave_out_rows: Iterable[str] = (), **flags: bool) -> None:
        """Record what has been found out about the app. Nothing that was once seen is unlearnt."""
        app = self._run.app
        changes: dict[str, object] = {name: True for name, value in flags.items() if value and not getattr(app, name)}
        if new := set(leave_out_rows).difference(app.leave_out_rows):
            changes["leave_out_rows"] = tuple(sorted({*new, *app.leave_out_rows}))
        if changes:
            with self.folder.changing():
                self.folder.store.replace([app.model_copy(update=changes).stage(self.folder)])

    def _log_head(self) -> str | None:
        stored = self.folder.store.get("checkpoint", self._run.log.rounds)
        return stored.file if stored else None

    def _serve(self) -> bool:
        """Answer the requests that wait, and say whether the served model has changed."""
        assert self.nodes
        if self._caught_up and not self._loop.has_work():
            return False
        self._run.flush()
        before = self._log_head() if self._caught_up else None
        self._loop.serve()
        self._loop.serve()  # one that was waiting for the clients, and any follow-up
        self._caught_up, log = True, self._run.log
        if changed := before != self._log_head():
            if log.rounds < self.number:
                self.resumed = self.number
                raise Refused("a restore has dropped rounds that the app has been through. Start it again.")
            self._state = log.checkpoint(log.rounds)
            self._take_state()
            self.on_change(self._run.arrays(self._state))
        self._tell()
        return changed

    def _take_state(self) -> None:
        """Give the app's strategy the state that it has at the end of the log as that now is."""
        replay, rounds = self._run.last_replay, self._run.log.rounds
        if not (replay and replay.end and replay.number == rounds and replay.end.weights.equal(self._state.weights)):
            replay = self._rebuilt()
        copies.adopt(self._strategy, replay.strategy)
        self._replayed: Mapping[str, ConfigRecord] = replay.configs
        if self.number >= self.resumed:
            self._take_configs()

    def _rebuilt(self) -> Replay:
        log, app, replay = self._run.log, self._run.app, self._run.new_replay()
        if not self.number and hasattr(self._strategy, "accountant") and not self._run.last_replay:
            replay.strategy.accountant = self._strategy.accountant  # it is new, and must book the logged rounds
        replay.seek(log.rounds, evaluate=True)
        if app.adds_noise:
            copies.reseed(replay.strategy)
        if log.oldest > 1 and self.rounds > log.rounds:
            logger.warning(
                "The log lacks the first %d rounds, so any state of the strategy's lacks them too.", log.oldest - 1
            )
        return replay

    def _take_configs(self) -> None:
        for kind, replayed in self._replayed.items():
            if kind in self._configs:
                self._configs[kind].update(replayed)
            self._left[kind] = {name: to_json(value) for name, value in replayed.items()}

    def _tell(self) -> None:
        """Let the app and its clients hear of each request that has been answered since they last did."""
        assert self.nodes
        told = self.folder.database.fact(TOLD) or []
        new = [request for request in self.folder.requests.all() if request.finished and request.id not in told]
        if new and self._run.app.keeps_state:
            self.nodes.drop_old_state()
        for request in new:
            if self._wrapping.on_erasure and request.state == "done" and request.model_after != request.model_before:
                self._wrapping.on_erasure(self._run.arrays(self._state), request)
            self.folder.database.set_fact(TOLD, told := [*told, request.id])

    def _keep_serving(self) -> None:
        try:
            while not self._stop.wait(POLL_SECONDS):
                self._serve()
        except Exception:
            logger.exception("Requests are no longer served. Those that wait are kept for the app's next start.")
            self._stack.close()

    def _linger(self, returned: bool) -> None:
        """Keep the ServerApp, and so its nodes, up for as long as requests are served."""
        try:
            while returned and self._serving.is_alive():
                self._stop.wait(1)
        finally:
            self.close()


def _data(arrays: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    return [(name, array.data) for name, array in arrays.items()]
