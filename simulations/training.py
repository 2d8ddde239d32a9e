"""Starting, resuming or extending a simulated run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedunlearn.data.schema import listing
from fedunlearn.data.sources import Source, open_source
from fedunlearn.errors import Refused
from fedunlearn.ledger import receipts
from fedunlearn.ledger.folder import RunFolder, is_run, refuse_other_files, site_folder
from fedunlearn.ledger.manifest import Manifest
from fedunlearn.models.building import check_fit, rebuild
from fedunlearn.service.listener import listening
from fedunlearn.settings import loading
from simulations.engines.table import Engine, find
from simulations.holdings import holding
from simulations.run import Run
from strategies import starting
from strategies.loop import Loop

logger = logging.getLogger("fedunlearn")


def train(
    experiment: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    engine: str | Engine = "local",
    home: str | Path | None = None,
) -> Run:
    """Train a federation into the folder `out`, or go on with the run that is there.

    `settings` holds dotted keys, such as `{"local.lr": 0.1}`, and overrides the experiment file. Without a file,
    relative paths and `module:function` names start from `home`, or else from the working folder.
    """
    out, connect = Path(out), find(engine)
    folder = RunFolder(out) if is_run(out) else None
    stored = starting.stored_experiment(folder) if folder else None
    wanted = loading.load(Path(experiment) if experiment else None, settings or {}, stored, Path(home or "").absolute())
    if folder and folder.manifest.deployed:
        raise Refused(f"{out} belongs to a deployment, whose server trains it.")
    if folder:
        loading.refuse_changes(folder.settings, wanted.settings)
    else:
        refuse_other_files(out)
    with listening(wanted.settings) as listener:
        source = open_source(wanted.settings, wanted.home)
        if folder is None:
            RunFolder.create(out, plan(wanted, source, out))
        run = Run(out, engine)
        receipts.signing_key(run.path)
        test = source.test(run.folder.brief.data)
        del source  # the workers load their own rows
        with run.folder.hold():
            starting.resume(run.folder, wanted)
            with connect(run.folder) as grid:
                Loop(run.folder, grid).run(test, listener, run.admission)
    return run


def plan(experiment: loading.Experiment, source: Source, out: Path) -> Manifest:
    """Checks all that a simulation can check before it starts. Nothing is written."""
    settings, survey = experiment.settings, source.survey()
    manifest = starting.plan(experiment, survey)
    with_data = next(client for client in survey.clients if client not in survey.empty)
    rows = source.holding(with_data, survey.schema).train
    check_fit(settings.model.name, rebuild(manifest.brief), rows.x[:64], survey.schema)
    if settings.scenario.name != "none":
        starting.require_client(settings.scenario.client, survey.clients, "scenario.client")
        holding(source, manifest.brief, settings.scenario.client)
    for client, ids in manifest.excluded_rows.items():
        if problem := source.holding(client, survey.schema, site_folder(out, client)).problem(ids):
            raise Refused(f'exclude-samples names rows of client "{client}", but {problem}')
    if survey.empty:
        logger.warning("These clients have no data, and take no part: %s.", listing(survey.empty))
    return manifest
