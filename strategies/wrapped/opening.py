"""Making the run folder of a wrapped app, or checking that the app is the one that made it."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord
from torch import Tensor

from fedunlearn.core import whole_state
from fedunlearn.core.schema import Schema
from fedunlearn.core.state_dicts import sha256
from fedunlearn.errors import Refused
from fedunlearn.flower.names import NodeNames
from fedunlearn.flower.records import to_json
from fedunlearn.flower.unpublished import frames
from fedunlearn.settings import loading
from fedunlearn.settings.loading import Experiment
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.app import RUN_VARIABLE, App
from fedunlearn.storage.folder import RunFolder, is_run
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import Staged
from fedunlearn.strategies import starting
from fedunlearn.strategies.publishing import publish
from fedunlearn.strategies.replay import copies
from fedunlearn.strategies.replay.replay import CHANGES
from fedunlearn.system.console import logger

NO_MODEL = "a wrapped app keeps its model to itself."
MAX_TIMEOUT = 1e6


def refuse_trees(strategy: object) -> None:
    if trees := [k for part in copies.own(strategy) for k in type(part).__mro__ if k.__name__.startswith("FedXgb")]:
        raise Refused(
            f"{trees[0].__name__} builds trees, and each is grown on the errors of all before it, so no client's part "
            "can be taken out. Train again without the client, or average a model's weights, such as a linear one's."
        )


def experiment(out: Path, settings: Mapping[str, Any], rounds: int, timeout: float | None) -> Experiment:
    """Load the settings. A new run logs without loss, so that its strategy can be taken through the log exactly."""
    stored = starting.stored_experiment(RunFolder(out)) if is_run(out) else None
    planned = {"rounds": rounds, "timeout": min(timeout or MAX_TIMEOUT, MAX_TIMEOUT)}
    return loading.load(None, {**({} if stored else {"log.precision": "float32"}), **settings, **planned}, stored, None)


def await_nodes(out: Path, grid: Any, strategy: object, timeout: float) -> NodeNames:
    """Wait for as many nodes as the strategy does, less any that are forgotten, and learn their names."""
    folder = RunFolder(out) if is_run(out) else None
    names = NodeNames(grid, timeout, (folder.database.fact("keys") or {}) if folder else {})
    wanted = copies.attribute(strategy, "min_available_nodes") or copies.attribute(strategy, "min_available_clients", 1)
    names.wait(min(wanted, len(folder.exclusions().eligible)) if folder else wanted)
    names.online()
    if any(identity.aggregates_securely for identity in names.identities.values()):
        raise Refused(
            "secure aggregation hides each client's update from the server, so none can be logged or taken out. Train "
            "again without the client, or wrap the app without it and bound what updates reveal with `LocalDpMod`."
        )
    return names


def open_folder(out: Path, wanted: Experiment, initial: Mapping[str, Tensor] | None, clients: list[str]) -> RunFolder:
    if is_run(out):
        folder = RunFolder(out)
        shapes = {spec.names[0]: spec.shape for spec in folder.config.layout.spans if spec.size}
        if not folder.manifest.wrapped or (initial and shapes != {n: t.shape for n, t in initial.items() if t.numel()}):
            raise Refused(f"{out} holds a run of another model. Name a new folder.")
        return folder
    if not initial or not any(tensor.numel() for tensor in initial.values()):
        raise Refused("the app starts with no arrays, so there is no model to log. Give it the initial weights.")
    unknown, layout = Schema(classes=(), shape=(), kind="float"), whole_state.layout_of(initial)
    config = RunConfig(
        run=secrets.token_hex(8), settings=wanted.settings, home=wanted.home, data=unknown, layout=layout
    )
    return RunFolder.create(
        out, Manifest(config=config, clients=clients, deployed=True, wrapped=True, unsplittable=NO_MODEL)
    )


def describe(folder: RunFolder, strategy: object, initial: Mapping[str, Tensor] | None) -> None:
    """Record a new app and its first weights, or refuse one whose strategy is not that of the log."""
    signature, log = copies.signature(strategy), RoundLog(folder)
    if app := App.of(folder):
        if changed := copies.differences(app.strategy, signature):
            raise Refused(f"{folder.path} was started with another strategy: {', '.join(changed)}. Name a new folder.")
        return
    assert initial
    app = App(
        strategy=signature, stock=copies.stock(strategy), array_names=list(initial), run_config=frames.run_config(),
        format_1=log.rounds > 0,
    )  # fmt: skip
    publish(folder, [app.stage(folder), *([] if log.rounds else initial_state(folder, initial))])


def initial_state(folder: RunFolder, initial: Mapping[str, Tensor]) -> list[Staged]:
    return RoundLog(folder).stage_start(whole_state.pack(initial, folder.config.layout), {})


def barred(out: Path) -> set[str]:
    """List the clients that may take no part in the run, if there is one."""
    return {*(folder := RunFolder(out)).manifest.clients} - folder.exclusions().eligible if is_run(out) else set()


def check_start(folder: RunFolder, initial: Mapping[str, Tensor] | None, config: ConfigRecord) -> None:
    """Refuse to pass the logged rounds off as those of another config, or of other initial weights."""
    log, app, stored = RoundLog(folder), App.of(folder), folder.store.get(CHANGES, "train/1")
    first, now = dict(stored.notes) if stored else {}, {name: to_json(value) for name, value in config.items()}
    asked, trains = folder.requests.waiting() or folder.exclusions().unchecked, folder.settings.rounds > log.rounds
    if app and app.format_1 and not stored:
        with folder.changing():
            folder.store.replace([folder.store.stage(CHANGES, "train/1", notes=now)])
    elif log.rounds and (trains or not asked) and (keys := changes(first, now)):
        changed = ", ".join(f"{name} ({first.get(name)!r} to {now.get(name)!r})" for name in keys)
        raise Refused(f"{folder.path} was started with another config: {changed}. Name a new folder.")
    if not initial or sha256(whole_state.unpack(log.checkpoint(0), log.layout)) == sha256(initial):
        return
    if not log.rounds:
        publish(folder, initial_state(folder, initial))
    elif asked or trains or folder.settings.serve or os.environ.get(RUN_VARIABLE):
        logger.warning("Going on with the run in %s. The initial weights that were given are not used.", folder.path)
    else:
        raise Refused(
            f"{folder.path} already holds these {log.rounds} rounds, from other initial weights. Name a new folder to "
            "train again, or use `fedunlearn export` for its model."
        )


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """List a config's new values, with None for each that has gone. Their texts are compared, as NaN equals nothing."""
    return {name: now.get(name) for name in (*before, *now) if repr(before.get(name)) != repr(now.get(name))}
