import datetime
import ipaddress
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load

import fedunlearn
from fedunlearn.core.state_dicts import sha256
from fedunlearn.service import access
from fedunlearn.service.listener import listening
from fedunlearn.storage import tokens

OPERATOR = {"FEDUNLEARN_TOKEN": "the-operators-token"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@contextmanager
def service(run, **settings):
    """The real server with no loop behind it, so requests stay queued until the test runs them."""
    settings = run.folder.settings.model_copy(update={"serve": "127.0.0.1:0"} | settings)
    with listening(settings) as listener, listener.serving(run.admission):
        yield listener.url


@pytest.fixture
def http(run):
    with service(run) as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        client.headers.update(bearer(tokens.operator_token(run.folder)))
        yield client


@pytest.fixture
def url_of(wait_for):
    return lambda process: wait_for(lambda: re.search(r'"url": "(.*?)"', process.log.read_text()))[1]


def test_a_request_is_on_disk_and_its_client_barred_before_the_202(run, http):
    response = http.post("/v1/requests", json={"clients": ["1"]})
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    assert fedunlearn.Run(run.path).status().clients["1"] == "barred"
    receipt = run.wait(response.json()["id"])
    assert http.get(response.headers["location"]).json() == json.loads(receipt.model_dump_json())
    assert receipt.asked_by == "operator" and http.get("/v1/status").json()["model_sha256"] == receipt.model_after
    assert sha256(load(http.get("/v1/model").content)) == receipt.model_after


def test_callers_at_once_get_one_request(http):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: http.post("/v1/requests", json={"clients": ["1"]}).json()["id"], range(8)))
    assert [request["id"] for request in http.get("/v1/requests").json()] == list(ids)


def test_bad_requests_get_their_codes_and_change_nothing(run, http):
    bodies = [
        (404, {"clients": ["nobody"]}),
        (404, {"class": "eleven"}),
        (404, {"clients": ["1"], "samples": ["99999"]}),
        (409, {"clients": list("01234")}),
        (409, {"clients": ["1"], "method": "purge"}),
        (409, {"transfer_rows": ["1"]}),
        *((422, body) for body in ({}, [], {"clients": []}, {"clients": "1"}, {"clients": ["1"], "force": 1})),
        (422, {"clients": ["1"], "class": "1"}),
        (422, {"clients": ["1"], "method": "magic"}),
    ]
    assert [(http.post("/v1/requests", json=body).status_code, body) for _, body in bodies] == bodies
    for content in (b"{", b'{"clients": ["\\ud800"]}', b'{"\\ud800": 1}', b'{"clients": ["1"], "epsilon": NaN}'):
        assert (
            http.post("/v1/requests", content=content, headers={"content-type": "application/json"}).status_code == 422
        )
    assert http.get("/v1/requests/none").status_code == http.post("/v1/requests/none/restore").status_code == 404
    assert run.status().requests == []


def test_every_route_but_health_and_the_description_needs_a_token(http):
    paths = httpx.get(http.base_url.join("/openapi.json"), trust_env=False).json()["paths"]
    assert len(paths) == 12
    for path, methods in paths.items():
        for method in methods:
            for header in ("", "Bearer", "Bearer wrong", "Basic x"):
                status = http.request(method, path, headers={"Authorization": header}).status_code
                assert status == (200 if path == "/healthz" else 401)


def test_a_clients_token_covers_its_own_erasure_until_it_is_revoked(run, http, cli, snapshot):
    token = cli("token", run.path, "--client", "1").strip()
    own, others = bearer(token), http.post("/v1/requests", json={"clients": ["2"]}).json()["id"]
    assert not any(token.split(".")[1].encode() in data for data in snapshot(run.path).values())
    for body in ({"clients": ["2"]}, {"clients": ["1", "3"]}, {"class": "1"}, {"clients": ["1"], "replay": 0}):
        assert http.post("/v1/requests", json=body, headers=own).status_code == 403
    for path in ("/v1/status", "/v1/model", "/metrics", f"/v1/requests/{others}"):
        assert http.get(path, headers=own).status_code == 403
    assert http.post(f"/v1/requests/{others}/restore", headers=own).status_code == 403
    request = http.post("/v1/requests", json={"clients": ["1"]}, headers=own).json()
    assert request["asked_by"] == "client:1" and http.get("/v1/requests", headers=own).json() == [request]
    assert http.get("/v1/requests", headers=bearer(token + "x")).status_code == 401
    tokens.revoke(run.folder, "1")
    assert http.get("/v1/requests", headers=own).status_code == 401


def test_a_large_body_is_refused_whether_or_not_it_declares_its_length(http):
    body = b" " * (access.MAX_BYTES + 1)
    for content in (body, iter([body])):
        assert http.post("/v1/requests", content=content).status_code == 413


def test_a_flood_of_wrong_tokens_is_slowed_and_locks_nobody_out(http, monkeypatch):
    monkeypatch.setattr(access, "CLIENT_RATE", 1)
    assert {http.get("/v1/status", headers=bearer("wrong")).status_code for _ in range(50)} == {401, 429}
    assert http.get("/v1/status").status_code == 200


def test_metrics_follow_the_ledger(run, http):
    run.forget("1", replay=0)
    families = text_string_to_metric_families(http.get("/metrics").text)
    values = {(s.name, s.labels.get("state")): s.value for family in families for s in family.samples}
    assert values["fedunlearn_rounds", None] == 8
    assert values["fedunlearn_requests", "done"] == values["fedunlearn_clients", "forgotten"] == 1


def test_any_address_but_loopback_needs_tls(run, train, tmp_path):
    with pytest.raises(fedunlearn.Refused, match="needs TLS"):
        run.serve("0.0.0.0:0")
    with pytest.raises(fedunlearn.Refused, match="needs TLS"):
        train(out=tmp_path / "new", serve="0.0.0.0:0")
    assert not (tmp_path / "new").exists()


def test_over_tls_the_client_checks_the_certificate(run, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    today, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, today - day, today + day)
    both = tmp_path / "both.pem"
    both.write_bytes(
        builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM)
        + key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    )
    with service(run, serve_certificate=str(both)) as url:
        token = tokens.operator_token(run.folder)
        assert url.startswith("https") and fedunlearn.Client(url, token, ca=both).status() == run.status()
        with pytest.raises(fedunlearn.FedUnlearnError, match="FEDUNLEARN_CA"):
            fedunlearn.Client(url, token).status()


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_live_run_forgets_while_it_trains_and_after_it(spawn, cli, wait_for, url_of, small_flags, tmp_path, engine):
    flags = [*small_flags, "--set", "rounds=150", "--set", "serve=127.0.0.1:0", "--engine", engine, "--json"]
    process = spawn("train", "--out", "live", *flags, env=OPERATOR)
    url = url_of(process)
    client = fedunlearn.Client(url, OPERATOR["FEDUNLEARN_TOKEN"])
    wait_for(lambda: client.status().rounds >= 5)
    during = client.forget("1")
    wait_for(lambda: client.status().accuracy)
    assert during.model_after != client.model_sha256  # training went on
    by_url = cli("forget", url, "--client", "2", "--replay", "0", "--json", env=OPERATOR)
    by_folder = fedunlearn.Run(tmp_path / "live").forget("3", replay=0)  # queued for the process that holds the run
    assert by_url["model_after"] == by_folder.model_before
    assert "no client" in cli("forget", url, "--client", "9", env=OPERATOR, code=2)
    assert "token" in cli("status", url, env={"FEDUNLEARN_TOKEN": "wrong"}, code=2)
    process.send_signal(signal.SIGTERM)
    status = json.loads(process.communicate()[0])
    assert (process.returncode, status["rounds"], status["model_sha256"]) == (0, 150, by_folder.model_after)
    events = [json.loads(line) for line in process.log.read_text().splitlines() if line.startswith("{")]
    assert [e["request"] for e in events if e.get("event") == "done"] == [during.id, by_url["id"], by_folder.id]
    assert fedunlearn.Run(tmp_path / "live").verify().receipts == 3 and not (tmp_path / "live/operator-token").exists()


def test_serve_finishes_what_was_accepted_before_a_crash(run, spawn, url_of):
    with service(run) as url:
        token = (run.path / "operator-token").read_text()
        request = httpx.post(
            f"{url}/v1/requests", json={"clients": ["1"]}, headers=bearer(token), trust_env=False
        ).json()
    client = fedunlearn.Client(url_of(spawn("serve", run.path, "--port", 0)), token)
    assert client.wait(request["id"]).state == "done" and client.status().rounds == 8
