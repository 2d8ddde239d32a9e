"""A server and its sites, each on a machine of its own. Starting one is slow, so each test follows a long story."""

import json
import shutil
import socket
import ssl
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load

import fedunlearn
from fedunlearn.deployment import keys
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.system.processes import free_port
from tests.deployment.digits import LOCAL, accuracy, backdoor_success

pytestmark = pytest.mark.timeout(1500)

SITES = ANN, BOB, MARY = "ann", "007", "St. Mary's"
NET = """
from torch import nn

from layers import Pause


def make():
    return nn.Sequential(Pause(), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
"""
LAYERS = """
import time
from pathlib import Path

from torch import nn


class Pause(nn.Module):
    def forward(self, x):
        while self.training and Path("pause").exists():
            Path("paused").touch()
            time.sleep(0.05)
        return x
"""


@pytest.fixture
def own_model(tmp_path):
    """A model in two files. A site stays in its round for as long as its working folder has a file `pause`."""
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "layers.py").write_text(LAYERS)
    return {"model.name": "net:make", **LOCAL}


@pytest.fixture
def simulate(tmp_path):
    def simulate(name, settings, **changes):
        settings = settings | {"data.source": "data"} | changes
        return fedunlearn.train(out=tmp_path / name, settings=settings, home=tmp_path)

    return simulate


def catch_in_a_round(cluster, site):
    """Returns how many rounds are done. The site stays in the next until it is let go."""
    (cluster.home(site) / "paused").unlink(missing_ok=True)
    (cluster.home(site) / "pause").touch()
    cluster.until((cluster.home(site) / "paused").exists)
    return cluster.rounds()


def let_go(cluster, site):
    (cluster.home(site) / "pause").unlink()


def finished(cluster, request):
    return cluster.until(
        lambda: next((r for r in cluster.status().requests if r.id == request.id and r.finished), None)
    )


def served_model(cluster):
    model = fedunlearn.Run(cluster.folder / "run").model()
    model.load_state_dict(load(cluster.service(lambda service: service.weights())))
    return model


def test_a_site_is_forgotten_in_mid_training_and_nobody_else_gets_in(cluster, deal, own_model, simulate, tmp_path):
    x, y = deal(*SITES, backdoor=MARY)
    private, public = keys.generate()
    (own_key := cluster.home(BOB) / "own.key").write_bytes(private)
    (tmp_path / "own.pub").write_text(f"{public} bob@example\n")
    cluster.init(SITES, "--public-key", f"{BOB}=own.pub", rounds=16, **own_model)
    (tmp_path / "away").mkdir()
    for name in ("net.py", "layers.py"):  # sites and the server must do with their own copies
        shutil.move(tmp_path / name, tmp_path / "away")
    cluster.start_server()
    cluster.start_site(ANN)
    cluster.start_site(BOB, "--key", own_key)
    cluster.start_site(MARY)
    cluster.until(lambda: cluster.rounds() >= 11)
    done = catch_in_a_round(cluster, MARY)
    before = backdoor_success(served_model(cluster), x, y)
    assert done < 16 and before > 0.8

    check_strangers_are_refused(cluster)
    token = cluster.command("token", cluster.folder / "run", "--client", MARY, machine="server")
    forget = ("forget", cluster.url, "--client", ANN)
    assert "token" in cluster.command(*forget, machine=MARY, token="a-wrong-token", code=2)
    assert "token" in cluster.command(*forget, machine=MARY, token=token, code=2)
    assert not cluster.status().requests

    (cluster.home(ANN) / "pause").touch()  # so that the erasure cannot end before it is looked at
    request = cluster.service(lambda service: service.submit(ForgetRequest(clients=[MARY])), MARY, token)
    assert cluster.status().clients == {ANN: "active", BOB: "active", MARY: "barred"}
    let_go(cluster, ANN)
    receipt = finished(cluster, request)  # without waiting for the forgotten site, which is still in its round
    erased = served_model(cluster)
    let_go(cluster, MARY)
    cluster.until(lambda: cluster.events("server", "waiting"))

    assert (receipt.state, receipt.asked_by, receipt.details["checked"]) == ("done", f"client:{MARY}", True)
    assert (cluster.status().rounds, cluster.status().clients[MARY]) == (16, "forgotten")
    assert [event["type"] for event in cluster.events(MARY, "answered")] == ["query.describe", *["train"] * (done + 1)]
    shutil.copytree(tmp_path / "away", tmp_path, dirs_exist_ok=True)
    retrained = simulate("retrained", own_model, rounds=16, exclude=MARY).model()
    floor = backdoor_success(retrained, x, y)
    after = [backdoor_success(model, x, y) for model in (erased, served_model(cluster))]
    print(f"backdoor {before:.3f}, then {after}, retrained {floor:.3f}")
    print(f"accuracy {accuracy(served_model(cluster), x, y):.3f}, retrained {accuracy(retrained, x, y):.3f}")
    assert max(after) < floor + 0.05
    assert accuracy(served_model(cluster), x, y) > accuracy(retrained, x, y) - 0.02

    again = cluster.command("forget", cluster.url, "--client", MARY, "--json", machine=MARY, token=token)
    (tmp_path / "receipt.json").write_text(json.dumps(again))
    assert again["id"] == receipt.id
    assert cluster.command("verify", "receipt.json", "--public-key", "federation/run/public-key.pem", "--json")["ok"]
    assert fedunlearn.Run(cluster.folder / "run").verify().ok
    check_nothing_is_left_or_sent(cluster)


def check_strangers_are_refused(cluster):
    host, trust = cluster.network.server_address, ssl.create_default_context(cafile=cluster.folder / "ca.crt")

    def post(target):
        with httpx.Client(base_url=f"https://{host}:{cluster.port}", verify=trust, trust_env=False) as server:
            return server.post("/", extensions={"target": target.encode()}).status_code

    control = ["/v1/control/start-run", "/v1/runtime/pull-messages", "/v1/fleet/../control/list-nodes", "/docs"]
    control += ["/v1/fleet/%2e%2e/control/list-nodes", "/v1/fleet/..%2fcontrol%2flist-nodes", "/v1/fleet/register-node"]
    assert [cluster.network.call(ANN, lambda target=target: post(target)) for target in control] == [403] * 7

    if cluster.network.apart:
        tables = (Path(f"/proc/{cluster.processes['server'].pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
        ports = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}  # listening

        def reachable(port):
            with socket.socket() as probe:
                return probe.connect_ex((host, port)) == 0

        assert len(ports) == 4
        assert cluster.network.call(ANN, lambda: set(filter(reachable, ports))) == {cluster.port, cluster.service_port}

    home = cluster.home("stranger")
    (home / "node.key").write_bytes(keys.generate()[0])
    node = [
        "flower-supernode",
        "--superlink",
        f"{host}:{cluster.port}",
        "--isolation",
        "process",
        "--port",
        free_port(),
    ]
    node += ["--root-certificates", cluster.folder / "ca.crt", "--auth-supernode-private-key", "node.key"]
    cluster.start("stranger", *node)
    cluster.processes["stranger"].wait(240)
    del cluster.processes["stranger"]
    log = (home / "log").read_text()
    assert "SuperNode terminated" in log and "SuperNode ID" not in log
    assert sorted(event["client"] for event in cluster.events("server", "connected")) == sorted(SITES)


def check_nothing_is_left_or_sent(cluster):
    """Flower sends arrays in NumPy's format, and the smallest here, a model, takes 19 kB."""
    folders = [cluster.folder, *map(cluster.home, ("server", *SITES))]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    outside = [path for path in files if cluster.folder / "run" not in path.parents]
    assert any("scratch" in path.parts for path in outside)
    for path in outside:
        assert path.name == "rows.npz" or (b"NUMPY" not in path.read_bytes() and path.stat().st_size < 16_000), path
    for pid in cluster.pids("server", "nginx") + cluster.pids("server", "flower-superlink"):
        opened = [str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_file()]
        assert not opened, "it has a file open, which may be one that no folder shows"
    for machine in ("server", *SITES):
        assert all(json.loads(line) for line in (cluster.home(machine) / "log").read_text().splitlines())
        assert not cluster.network.apart or cluster.network.strays(machine) == 0


def test_training_and_requests_outlast_every_kind_of_crash(cluster, deal, own_model, simulate):
    deal(*SITES)
    cluster.init(SITES, "--min-sites=3", rounds=8, **own_model)
    (cluster.home(ANN) / "pause").touch()
    for site in SITES:
        cluster.start_site(site)  # before the server, for which they wait
    cluster.start_server()

    done = catch_in_a_round(cluster, ANN)
    cluster.kill(ANN)
    cluster.start_site(ANN)
    assert catch_in_a_round(cluster, ANN) == done  # it has been given the same round again
    let_go(cluster, ANN)
    cluster.until(lambda: cluster.rounds() > done)

    done = catch_in_a_round(cluster, BOB)
    cluster.kill(BOB, "flower-supernode")
    cluster.until(lambda: len(cluster.events(BOB, "joining")) == 2)
    assert catch_in_a_round(cluster, BOB) == done

    cluster.kill("server", "flower-superlink")
    cluster.until(lambda: cluster.events("server", "restarting"))
    let_go(cluster, BOB)
    cluster.until(lambda: cluster.rounds() > done)

    done = catch_in_a_round(cluster, ANN)
    assert done < 8 and not cluster.status().dropped_replies
    assert cluster.status().model_sha256 == simulate("unbroken", own_model, rounds=done).model_sha256

    request = cluster.service(lambda service: service.submit(ForgetRequest(clients=[MARY], method="retrain")))
    orphans = cluster.pids("server")
    cluster.processes["server"].kill()  # its programs must follow it, or they would keep the ports and the run
    cluster.processes.pop("server").wait()
    cluster.until(lambda: not any(map(alive, orphans)))
    assert cluster.status().clients[MARY] == "barred"
    let_go(cluster, ANN)
    cluster.start_server()
    cluster.until(lambda: cluster.events("server", "waiting"))

    status = cluster.service(lambda service: service.status())
    assert (status.rounds, status.clients) == (8, {ANN: "active", BOB: "active", MARY: "forgotten"})
    assert [(r.id, r.state, r.guarantee) for r in status.requests] == [(request.id, "done", "exact")]
    assert status.model_sha256 == simulate("without", own_model, rounds=8, exclude=MARY).model_sha256
    assert fedunlearn.Run(cluster.folder / "run").verify().ok


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_sites_come_and_go_and_an_erasure_needs_none_of_them(cluster, deal, own_model):
    late = "Zürich"
    deal(*SITES, late)
    stated = {"data.classes": "0,1,2,3,4,5,6,7,8,9", "data.shape": "1,8,8", "data.kind": "float"}
    cluster.init(SITES, "--min-sites=2", rounds=10, **own_model, **stated)
    cluster.start_server()
    (cluster.home(ANN) / "pause").touch()
    cluster.start_site(ANN)
    cluster.start_site(MARY)
    assert catch_in_a_round(cluster, ANN) == 0
    cluster.add(late)
    cluster.start_site(late)
    cluster.start_site(BOB)
    cluster.until(lambda: len(cluster.events("server", "connected")) == 4)
    let_go(cluster, ANN)
    cluster.until(lambda: cluster.rounds() >= 7)

    done = catch_in_a_round(cluster, BOB)
    cluster.kill(BOB, "fedunlearn.clients.site_app")
    let_go(cluster, BOB)
    cluster.until(lambda: cluster.events("server", "waiting") and len(cluster.events("server", "connected")) == 5)
    dropped = {(reply.round, reply.client): reply.reason for reply in cluster.status().dropped_replies}
    assert dropped[1, BOB] == "no reply" and dropped[done + 1, BOB] == "it went offline"
    assert {client for _, client in dropped} == {BOB} and cluster.status().rounds == 10
    assert [event["type"] for event in cluster.events(late, "answered")] == [*["train"] * 9, "evaluate"]

    cluster.stop(*SITES, late)
    receipt = cluster.command("forget", cluster.url, "--client", late, "--json")
    assert (receipt["state"], receipt["client_rounds"]) == ("done", 0)
    assert (receipt["details"]["replayed"], receipt["details"]["checked"]) == (0, False)
    assert "Nothing was run again or checked" in receipt["details"]["note"]
    assert receipt["model_before"] != receipt["model_after"] == cluster.status().model_sha256

    for site in SITES:
        cluster.start_site(site)
    follow_up = cluster.until(lambda: cluster.status().requests[1:])[0]
    follow_up = finished(cluster, follow_up)
    assert (follow_up.action, follow_up.refers_to, follow_up.state) == ("follow-up", receipt["id"], "done")
    assert follow_up.details["checked"] and follow_up.details["replayed"] >= 2 and "absent" not in follow_up.details
    assert follow_up.model_before == receipt["model_after"] != follow_up.model_after
    assert cluster.command("verify", cluster.folder / "run", "--json", machine="server")["receipts"] == 2


def test_a_site_that_works_past_the_timeout_takes_part_again_without_a_restart(cluster, deal, own_model):
    deal(ANN, BOB)
    cluster.init((ANN, BOB), rounds=2, timeout=8, **own_model)
    cluster.start_server()
    (cluster.home(BOB) / "pause").touch()
    cluster.start_site(ANN)
    cluster.start_site(BOB)
    cluster.until(lambda: cluster.rounds() == 1)
    let_go(cluster, BOB)
    cluster.until(lambda: cluster.events("server", "waiting"))
    dropped = [(reply.round, reply.client, reply.reason) for reply in cluster.status().dropped_replies]
    assert dropped == [(1, BOB, "no reply within the timeout of 8 s")]
    assert [event["type"] for event in cluster.events(BOB, "answered")] == [
        "query.describe", "train", "train", "evaluate",
    ]  # fmt: skip
    assert not cluster.events(BOB, "restarting")
