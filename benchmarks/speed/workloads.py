"""The work that FedUnlearn and its peers are given, and the clock that they are timed by."""

import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

import fedunlearn
from fedunlearn.data.sources import open_source
from fedunlearn.models.building import rebuild
from fedunlearn.settings import loading
from fedunlearn.simulations.training import plan
from fedunlearn.strategies.sampling import pick

ROOT = Path(__file__).parents[2]
STOCK_APP = Path(__file__).with_name("stock-app")


def mnist_settings(mnist, model, clients, cohort, rounds):
    """Equal clients, and batches that divide their rows, so that every contestant takes the same steps."""
    return {
        "data.source": str(mnist),
        "data.partition": "iid",
        "data.clients": clients,
        "fraction": cohort / clients,
        "rounds": rounds,
        "model.name": model,
        "local.batch-size": 30,
    }


def export(settings, path):
    """For a peer: the very module, each client's rows, and each round's clients."""
    experiment = loading.load(None, settings, None, path.parent)
    source = open_source(experiment.settings)
    manifest, _ = plan(experiment, source)
    rows = {client: source.client_data(client, manifest.config.data).train for client in manifest.clients}
    cohorts = (pick(manifest.clients, settings["fraction"], 0, t + 1) for t in range(settings["rounds"]))
    work = {
        "model": rebuild(manifest.config),
        "rows": {client: (own.x, own.y) for client, own in rows.items() if own},
        "cohorts": [[c for c in picked if rows[c]] for picked in cohorts],
        "batch": settings["local.batch-size"],
        "lr": experiment.settings.local.lr,
        "optimizer": {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[experiment.settings.local.optimizer],
    }
    torch.save(work, path)
    return path


def pace(ends):
    """Seconds a round, from the times at which rounds ended. The first fifth is left out, as it includes starting."""
    ends = ends[max(0, len(ends) // 5 - 1) :]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def our_pace(settings, out):
    """The same for `fedunlearn.train`, which reports each fifth."""
    marks, handler, logger = [], logging.Handler(), logging.getLogger("fedunlearn")
    handler.emit = marks.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    fedunlearn.train(out=out, settings=settings)
    logger.removeHandler(handler)
    first, *_, last = (record for record in marks if record.msg.startswith("Trained"))
    shutil.rmtree(out)
    return (last.created - first.created) / (last.args[0] - first.args[0])


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def stored_pace(run):
    """From the times at which a run's checkpoints were written."""
    return pace(sorted(path.stat().st_mtime for path in run.glob("store/checkpoint-*"))[1:])


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def watched(*arguments):
    """Runs the command. Returns its seconds, and its resident bytes, without its workers', every 10 ms."""
    command, memory, started = [sys.executable, "-m", "fedunlearn", *map(str, arguments)], [], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        while run.poll() is None:
            with suppress(OSError):
                memory.append(int(Path(f"/proc/{run.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
            time.sleep(0.01)
        assert run.returncode == 0, run.stderr.read().decode()
    return time.perf_counter() - started, memory
