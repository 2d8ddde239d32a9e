"""`fedunlearn.wrap`: an app's strategy, with the round log, erasure and the service."""

import copy
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fedunlearn.core.layout import Layout
from fedunlearn.core.limits import MAX_REASON_LENGTH
from fedunlearn.core.schema import Schema
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.flower.exchange import exchange
from fedunlearn.flower.names import NodeNames
from fedunlearn.service.listener import listening
from fedunlearn.settings import loading
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.folder import RunFolder, is_run
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies import starting
from fedunlearn.strategies.loop import Loop
from fedunlearn.strategies.publishing import publish
from fedunlearn.strategies.wrapped import translation
from fedunlearn.strategies.wrapped.backend import AppBackend, only
from fedunlearn.system.console import log_to_stderr, logger

SETTABLE = ("seed", "serve", "serve-certificate", "serve-key", "threads", "log.precision", "log.window")
NO_MODEL = "a wrapped app keeps its model to itself."


def wrap(strategy: Strategy, out: str | Path, settings: Mapping[str, Any] | None = None) -> "Wrapped":
    """`out` is the run folder to make or resume. A strategy whose rule cannot be rerun is refused here."""
    if foreign := set(settings or {}).difference(SETTABLE):
        raise Refused(f'a wrapped app cannot set "{min(foreign)}"; it can set {", ".join(SETTABLE)}.')
    return Wrapped(cast(FedAvg, strategy), Path(out), translation.settings_of(strategy) | dict(settings or {}))


@dataclass(frozen=True)
class Wrapped:
    strategy: FedAvg
    out: Path
    settings: Mapping[str, Any]

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As Flower's `Strategy.start`. The result's arrays are the served model, with every erasure so far."""
        log_to_stderr()
        experiment = loading.load(None, {**self.settings, "rounds": num_rounds, "timeout": timeout}, None, Path.cwd())
        layout, order, result = translation.layout_of(initial_arrays), list(initial_arrays), Result()
        names = NodeNames(grid, timeout, (RunFolder(self.out).database.fact("keys") or {}) if is_run(self.out) else {})
        with listening(experiment.settings) as listener:
            names.wait(self.strategy.min_available_nodes)
            folder = self._open(experiment, layout, sorted(names.online()))
            log, clients = (
                RoundLog(folder),
                AppBackend(folder, names, self.strategy, train_config or ConfigRecord(), order),
            )

            def arrays() -> ArrayRecord:
                return translation.to_arrays(log.checkpoint(log.rounds).weights, layout, order)

            def measure() -> None:
                number, strategy = log.rounds, self.strategy
                if clients.replies:
                    aggregate = partial(strategy.train_metrics_aggr_fn, clients.replies, strategy.weighted_by_key)
                    if (metrics := _metrics(aggregate, number, "training")) is not None:
                        result.train_metrics_clientapp[number] = metrics
                    nodes = [
                        node for client, node in clients.online().items() if client in folder.exclusions().eligible
                    ]
                    if scores := _evaluate(strategy, grid, nodes, number, arrays(), evaluate_config, timeout):
                        result.evaluate_metrics_clientapp[number] = scores
                if evaluate_fn and (scores := evaluate_fn(number, arrays())) is not None:
                    result.evaluate_metrics_serverapp[number] = scores

            with folder.locked():
                starting.resume(folder, experiment)
                if folder.store.get("checkpoint", 0) is None:
                    publish(folder, log.stage_start(TrainState(translation.to_flat(initial_arrays, layout)), {}))
                print(f"The run is in {folder.path}")
                measure()
                Loop(folder, clients, after_step=measure).run(None, listener)
                result.arrays = arrays()
        return result

    def _open(self, experiment: loading.Experiment, layout: Layout, clients: list[str]) -> RunFolder:
        if is_run(self.out):
            folder = RunFolder(self.out)
            if not folder.manifest.wrapped or folder.config.layout != layout:
                raise Refused(f"{self.out} holds a run of another model. Name a new folder.")
            return folder
        unknown = Schema(classes=(), shape=(), kind="float")
        config = RunConfig(
            run=secrets.token_hex(8), settings=experiment.settings, home=experiment.home, data=unknown, layout=layout
        )
        manifest = Manifest(config=config, clients=clients, deployed=True, wrapped=True, unsplittable=NO_MODEL)
        return RunFolder.create(self.out, manifest)


def _evaluate(
    strategy: FedAvg,
    grid: Grid,
    nodes: list[int],
    number: int,
    arrays: ArrayRecord,
    config: ConfigRecord | None,
    timeout: float,
) -> MetricRecord | None:
    """The app's own federated evaluation, among the clients that remain."""
    strategy = copy.copy(strategy)
    strategy.min_evaluate_nodes, strategy.min_available_nodes = min(strategy.min_evaluate_nodes, len(nodes)), 0
    messages = list(strategy.configure_evaluate(number, arrays, config or ConfigRecord(), only(nodes)))
    replies = [_shortened(reply) for reply in exchange(grid, messages, timeout) if reply]
    return _metrics(partial(strategy.aggregate_evaluate, number, replies), number, "evaluation") if messages else None


def _shortened(reply: Message) -> Message:
    """Flower logs the whole of an error's reason."""
    if reply.has_error():
        reply.error = Error(reply.error.code, (reply.error.reason or "")[:MAX_REASON_LENGTH])
    return reply


def _metrics(aggregate: Callable[[], MetricRecord | None], number: int, kind: str) -> MetricRecord | None:
    """Flower's aggregation raises where one site's metrics differ in form from the others', or no site has rows."""
    try:
        return aggregate()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:MAX_REASON_LENGTH]
        logger.warning("Round %d has no %s metrics, as they could not be aggregated (%s).", number, kind, reason)
        return None
