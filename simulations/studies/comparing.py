"""Methods side by side, over several seeds."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.evaluation import tables
from fedunlearn.evaluation.report.page import write_report
from fedunlearn.evaluation.results import Seed, Study
from fedunlearn.settings import loading
from fedunlearn.settings.hooks import HookSettings
from fedunlearn.simulations.backends.cluster import joined_ray, real_home, restore_home
from fedunlearn.simulations.backends.table import find
from fedunlearn.simulations.studies.seed_comparison import SeedComparison
from fedunlearn.simulations.training import plan
from fedunlearn.storage import disk
from fedunlearn.storage.folder import refuse_other_files
from fedunlearn.strategies import starting
from fedunlearn.strategies.unlearners.table import BUILT_IN, register
from fedunlearn.system.plugins import library_call

SETTINGS = "settings.json"


@library_call()
def compare(
    experiment: str | Path | None = None,
    *,
    out: str | Path,
    methods: Sequence[str] | None = None,
    seeds: int = 3,
    settings: Mapping[str, Any] | None = None,
    shadows: int = 0,
    engine: str = "ray",
) -> Study:
    """Forget the scenario's target by each method, and write `results.json`, `results.csv` and `report.html`.

    A method is a built-in name or `module:Class`. Seeds count up from the experiment's, and on the Ray engine they
    run in parallel. Called again with the same `out`, it does only what is missing.
    """
    out = Path(out).resolve()
    wanted = loading.load(Path(experiment) if experiment else None, settings or {}, None, Path.cwd())
    wanted = replace(wanted, settings=wanted.settings.model_copy(update={"hooks": HookSettings()}))  # they are trials
    find(engine)
    if seeds < 1 or shadows % 2 or 0 != shadows < 4:
        raise Refused("a comparison needs one seed or more, and shadow runs in pairs: none, or four or more.")
    chosen = list(methods or BUILT_IN)
    for method in chosen:
        register(method, wanted.home)
    _open(out, wanted)
    comparisons = []
    for seed in range(wanted.settings.seed, wanted.settings.seed + seeds):
        seeded = replace(wanted, settings=wanted.settings.model_copy(update={"seed": seed}))
        comparisons.append(SeedComparison(seeded, out / f"seed-{seed}", chosen, bool(methods), shadows))
    results = _in_parallel(comparisons) if engine == "ray" and seeds > 1 else [each.run() for each in comparisons]
    target = next((r.target for seed in results for trial in seed.trials for r in trial.receipts), "the target")
    study = Study(target=str(target), scenario=wanted.settings.scenario.name, seeds=results)
    (out / "results.json").write_text(study.model_dump_json(indent=1), encoding="utf-8")
    tables.write_csv(study, out / "results.csv")
    write_report(study, out / "report.html")
    return study


def _open(out: Path, wanted: loading.Experiment) -> None:
    if (out / SETTINGS).exists():
        stored = loading.parse(json.loads((out / SETTINGS).read_bytes()))
        loading.refuse_changes(stored, wanted.settings, strictly=True)
        return
    refuse_other_files(out)
    source = open_source(wanted.settings, wanted.home)
    starting.require_client(wanted.settings.scenario.client, plan(wanted, source)[1].clients, "scenario.client")
    out.mkdir(parents=True, exist_ok=True, mode=0o700)
    disk.write(out / SETTINGS, json.dumps(wanted.settings.dotted()).encode())


def _in_parallel(comparisons: Sequence[SeedComparison]) -> list[Seed]:
    with joined_ray() as ray:
        settings = comparisons[0].experiment.settings
        cores = min(settings.threads, int(ray.cluster_resources()["CPU"]))
        gpus = 0.25 if settings.device == "cuda" else 0
        task = ray.remote(_run_seed).options(num_cpus=cores, num_gpus=gpus, max_retries=0)
        try:
            return list(ray.get([task.remote(comparison, real_home()) for comparison in comparisons]))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


def _run_seed(comparison: SeedComparison, home: str | None) -> Seed:
    restore_home(home)
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # the other cores are the other seeds'
    return comparison.run()
