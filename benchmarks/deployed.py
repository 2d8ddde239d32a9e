"""A server and its sites on one machine, over TLS: the time that things take, and how a site or person is forgotten.

    python benchmarks/deployed.py speed
    python benchmarks/deployed.py forgetting [--seeds 3] [--sites 9]
    python benchmarks/deployed.py person

Needs nginx. As root, each machine gets a network namespace of its own.
"""

import argparse
import os
import statistics
import string
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from tests.deployment import digits
from tests.deployment.cluster import running
from tests.hospitals import files_with
from tests.visits import PATIENT, Clinics

SITES = ("a", "b", "c")
ROUNDS = 30
LARGE = """
from torch import nn

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3200), nn.ReLU(), nn.Linear(3200, 3200), nn.Linear(3200, 10))
"""


@contextmanager
def deployed(settings, sites=SITES):
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch)) as cluster:
        (cluster.root / "large.py").write_text(LARGE)
        test = digits.deal(cluster.root / "data", sites, backdoor="c", seed=settings.get("seed", 0))
        cluster.init(sites, **settings)
        cluster.start_server()
        for site in sites:
            cluster.start_site(site)
        yield cluster, test


def seconds(wait, *arguments):
    started = time.perf_counter()
    wait(*arguments)
    return time.perf_counter() - started


def next_round(cluster):
    done = cluster.rounds()
    cluster.until(lambda: cluster.rounds() > done)


def processor_seconds(cluster):
    def spent(pid):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    return {machine: sum(map(spent, cluster.pids(machine))) for machine in ("server", *SITES)}


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 10**6


def timings():
    for name, model in (("mlp", "mlp"), ("10 million parameters", "large:make")):
        with deployed({"rounds": 1000, "model.name": model, "local.batch-size": 256}) as (cluster, _):
            print(f"{name}: from the commands to the end of round 1, {seconds(next_round, cluster):.1f} s")
            before = processor_seconds(cluster)
            print(f"  a round, median of 9: {statistics.median(seconds(next_round, cluster) for _ in range(9)):.2f} s")
            spent = {name: round((now - before[name]) / 9, 2) for name, now in processor_seconds(cluster).items()}
            print(f"  processor seconds a round: {spent}; load {os.getloadavg()[0]:.1f}")
            for machine, program in (("server", "flower-superlink"), ("a", "flower-supernode")):
                print(f"  memory of {program} after those: {resident(*cluster.pids(machine, program))} MB")
            if model != "mlp":
                continue
            cluster.kill("a")
            cluster.start_site("a")
            back = seconds(cluster.until, lambda: len(cluster.events("server", "connected")) > len(SITES))
            print(f"  from killing and starting a site until it is back: {back:.1f} s")
            next_round(cluster)
            cluster.kill("server")
            cluster.start_server()
            print(f"  from killing and starting the server to the next round: {seconds(next_round, cluster):.1f} s")


def forgetting(seed, sites):
    """The request comes after the last round, so that further training has no part in the result."""
    settings = {"seed": seed, "rounds": ROUNDS, **digits.LOCAL}
    with deployed(settings, string.ascii_lowercase[:sites]) as (cluster, test):
        cluster.until(lambda: cluster.events("server", "waiting"))
        run = fedunlearn.Run(cluster.folder / "run")
        models = {"before": run.model()}
        receipt = cluster.service(lambda service: service.forget("c"))
        models["after"] = run.model()
        retraining = cluster.service(lambda service: service.forget("c", method="retrain"))
        models["retrained"] = run.model()
    scores = (
        f"{n} {digits.backdoor_success(m, *test):.1%} / {digits.accuracy(m, *test):.1%}" for n, m in models.items()
    )
    print(f"seed {seed}, backdoor / accuracy: {', '.join(scores)}")
    print(f"  {receipt.seconds} s and {receipt.client_work:.0%} of the work; retraining took {retraining.seconds} s")


def person():
    """A patient has been to three of five hospitals, one of which is offline when they ask."""
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch)) as cluster:
        clinics = Clinics(cluster.root, model__name="mlp", data__test_share=0)
        cluster.init(clinics.rows, rounds=5, **clinics.settings)
        cluster.start_server()
        for site in clinics.rows:
            cluster.start_site(site)
        cluster.until(lambda: cluster.events("server", "waiting"))
        cluster.kill("c")
        request = cluster.service(lambda service: service.wait(service.submit(ForgetRequest(subjects=[PATIENT])).id))
        print(f"with a hospital offline the request is {request.state}: {request.waits_for}")
        cluster.start_site("c")
        cluster.until(lambda: cluster.status().requests[-1].finished)
        receipt = cluster.status().requests[-1]
        rows = {site: own.rows for site, own in receipt.found.clients.items()}
        print(f"once it is back: {receipt.state}, {receipt.guarantee}, in {receipt.seconds} s, with rows at {rows}")
        cluster.command("certificate", cluster.url, receipt.id, "--out", "certificate.html")
        print("files of any machine that hold the id:", *sorted(files_with(PATIENT, cluster.root)))
        print("the bytes are a fresh run's without them:", receipt.model_after == clinics.without(PATIENT).model_sha256)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "forgetting", "person"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sites", type=int, default=9)
    options = parser.parse_args()
    if options.measure == "speed":
        timings()
    elif options.measure == "person":
        person()
    else:
        for seed in range(options.seeds):
            forgetting(seed, options.sites)
