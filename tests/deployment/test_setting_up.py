"""What `fedunlearn deploy` makes, and what it refuses, with nothing started."""

import socket
import ssl
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedunlearn import Refused
from fedunlearn.cli import app
from fedunlearn.deployment import authority, bundle, keys
from fedunlearn.deployment.config import ServerConfig
from fedunlearn.deployment.folder import Deployment
from fedunlearn.system.processes import free_port

INIT = ("init", "--out", "fed", "--host", "fl.example.org", "--site", "a", "--site", "b")


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def deploy(*arguments):
        result = CliRunner().invoke(app, ["deploy", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output

    return deploy


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def handshake(folder, authority_file, host):
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(folder / "server.crt", folder / "server.key")
    client = ssl.create_default_context(cafile=authority_file)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(server.wrap_socket, theirs, server_side=True)
        with client.wrap_socket(ours, server_hostname=host):
            serving.result().close()


def test_a_bundle_holds_the_models_code_and_no_data_or_other_secret(deploy, tmp_path):
    for name, text in {
        "exp/run.toml": 'rounds = 7\n[model]\nname = "my_net:make"',
        "exp/my_net.py": "import json\nfrom my_parts.width import WIDTH\ndef make(): ...",
        "exp/my_parts/width.py": "import my_sizes\nWIDTH = 3",
        "exp/my_parts/patients.csv": "secret",
        "exp/my_sizes.py": "",
        "exp/prepare.py": "",
        "exp/vocabulary.txt": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "b.pub").write_text(f"\ufeff{(public := keys.generate()[1])} b@example\r\n")
    deploy(*INIT, "exp/run.toml", "--include", "exp/vocabulary.txt", "--public-key", "b=b.pub")

    deployment, bundles = Deployment("fed"), tmp_path / "fed" / "bundles"
    code = {"code/my_net.py", "code/my_parts/width.py", "code/my_sizes.py", "code/vocabulary.txt"}
    assert names(bundles / "b") == {"site.toml", "ca.crt", *code} == names(bundles / "a") - {"node.key"}
    assert deployment.config().sites == {"a": keys.public_of(bundles / "a" / "node.key"), "b": public}
    assert deployment.experiment().settings.rounds == 7
    for path in (deployment.path, deployment.path / "ca.key", bundles / "a", bundles / "a" / "node.key"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_the_certificate_is_for_the_named_hosts_and_sites_outlast_its_renewal(deploy, tmp_path):
    deploy(*INIT, "--host", "10.0.0.5", "--host", "fd00::5")
    folder = tmp_path / "fed"
    trusted, old = folder / "bundles" / "a" / "ca.crt", (folder / "server.key").read_bytes()
    deploy("renew", "fed")
    assert (folder / "server.key").read_bytes() != old
    for host in ("fl.example.org", "10.0.0.5", "fd00::5", "127.0.0.1"):
        handshake(folder, trusted, host)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(folder, trusted, "other.example.org")


@pytest.mark.parametrize("site", ["St. Mary's", "007", "Zürich", "=1+1", "<b>", "../x", "..", 'a"b\\', "長" * 256])
def test_a_sites_id_stays_text(deploy, tmp_path, site):
    deploy(*INIT)
    (tmp_path / "k=1.pub").write_text(keys.generate()[1])
    deploy("add", "fed", f"--site={site}", f"--public-key={site}=k=1.pub")
    made = tomllib.loads((tmp_path / "fed" / "bundles" / bundle.folder_name(site) / "site.toml").read_text())
    assert made["client-id"] == site and list(Deployment("fed").config().sites) == ["a", "b", site]


@given(st.lists(st.text("aA.-/ é", min_size=1), min_size=2, max_size=8, unique=True))
def test_no_two_sites_share_a_bundle(sites):
    folders = {bundle.folder_name(site).lower() for site in sites}
    assert len(folders) == len(sites) and not any("/" in name or name.startswith(".") for name in folders)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--host", "https://fl.example.org"], "no scheme or port"),
        (["--host", "0.0.0.0"], "not a name or address"),
        (["--listen", "0.0.0.0; user root"], "listen"),
        (["--site", "a"], "named twice"),
        (["--site", " c"], "no space at either end"),
        (["--site", "c" * 257], "256"),
        (["--port", "8470"], "cannot share"),
        (["--port", "70000"], "port"),
        (["--min-sites", "3"], "only 2 sites"),
        (["--public-key", "c=ed.pub"], "an ID that --site names"),
        (["--public-key", "a=ed.pub"], "not an OpenSSH ECDSA public key"),
        (["--public-key", "a=missing.pub"], "cannot read"),
        (["--public-key", "a=good.pub", "--public-key", "b=good.pub"], "needs its own"),
        (["--set", "scenario.name=backdoor"], "real sites"),
        (["--set", "strategy=purge"], "purge.transfer"),
        (["--set", "model.name=absent:make"], "sites could not load"),
        (["--set", "round=3"], 'Did you mean "rounds"'),
        (["--include", "/etc"], "inside the experiment's folder"),
    ],
)
def test_bad_input_makes_nothing(deploy, tmp_path, extra, cause):
    other = ed25519.Ed25519PrivateKey.generate().public_key()
    (tmp_path / "ed.pub").write_bytes(other.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    (tmp_path / "good.pub").write_text(keys.generate()[1])
    with pytest.raises(Refused, match=cause):
        deploy(*INIT, *extra)
    assert {path.name for path in tmp_path.iterdir()} == {"ed.pub", "good.pub"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (INIT, "is not empty"),
        (("add", "fed", "--site", "a"), "bound to its key"),
        (("add", "fed", "--site", "aa", "--replace"), 'Did you mean "a"'),
        (("server", "fed/bundles"), "not a deployment folder"),
        (("site", "fed", "--data", "fed/ca.crt"), "not a site's bundle"),
        (("site", "fed/bundles/a", "--data", "missing.csv"), "no file or folder"),
        (("site", "fed/bundles/a", "--data", ".", "--key", "fed/bundles/b/node.key"), 'not the key that "a"'),
        (("site", "fed/bundles/a", "--data", ".", "--key", "fed/ca.key"), "not an OpenSSH ECDSA private key"),
        (("site", "fed/bundles/a", "--data", ".", "--privacy-budget", "nan"), "privacy-budget"),
    ],
)
def test_a_refused_command_changes_nothing(deploy, tmp_path, snapshot, command, cause):
    deploy(*INIT)
    before = snapshot(tmp_path)
    with pytest.raises(Refused, match=cause):
        deploy(*command)
    assert snapshot(tmp_path) == before


@pytest.mark.usefixtures("nginx")
def test_a_server_that_cannot_start_says_why_and_does_not_try_for_ever(deploy, cli, tmp_path, monkeypatch):
    stated = ["--set=data.classes=0,1", "--set=data.shape=4", "--set=exclude=aa"]
    ports = ["--port", str(free_port()), "--service-port", str(free_port())]
    deploy(*INIT, "--listen", "127.0.0.1", *ports, *stated)
    assert 'Error: exclude names "aa"' in cli("deploy", "server", "fed", code=2).splitlines()[-1]
    assert not (tmp_path / "fed" / "run").exists()

    monkeypatch.setattr(authority, "SERVER_DAYS", 0)
    deploy("renew", "fed")
    assert "deploy renew" in cli("deploy", "server", "fed", code=2)


def test_training_begins_with_all_sites_and_goes_on_with_most():
    config = ServerConfig.checked("", {"hosts": ["h"], "listen": "::", "port": 1})
    assert [config.quorum(sites, begun=False) for sites in (1, 2, 3, 10)] == [1, 2, 3, 10]
    assert [config.quorum(sites, begun=True) for sites in (1, 2, 3, 10)] == [1, 2, 2, 6]
    assert config.model_copy(update={"min_sites": 3}).quorum(2, begun=True) == 2  # one has been forgotten
