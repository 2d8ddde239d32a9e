"""The methods that need work from real sites."""

import csv
import json

import numpy as np
import pytest

import fedunlearn
from fedunlearn import Refused
from fedunlearn.storage.forget_request import ForgetRequest
from tests.hospitals import files_with

pytestmark = pytest.mark.timeout(1500)

SITES = ANN, BOB = "ann", "bob"
PATIENT = "MRN-480217"


def as_table(path):
    with np.load(path) as file, path.with_suffix(".csv").open("w", newline="") as table:
        rows = zip(file["id"], file["x"].reshape(-1, 64), file["y"], strict=True)
        lines = ([i, f"MRN-{480000 + int(i[3:]) % 233}", *x, y] for i, x, y in rows)  # three rows at each site
        csv.writer(table).writerows([["id", "mrn", *(f"p{n}" for n in range(64)), "label"], *lines])
    path.unlink()
    return path.with_suffix(".csv")


def test_a_class_a_person_and_rows_are_forgotten_within_each_sites_own_privacy_limits(cluster, deal, tmp_path):
    x, y = deal(*SITES)
    _, bobs = (as_table(tmp_path / "data" / f"{site}.npz") for site in SITES)
    good = bobs.read_bytes()
    bobs.write_bytes(good.replace(b"row701,", b"row700,"))
    settings = {"rounds": 4, "local.lr": 0.1, "local.epochs": 3, "data.id-column": "id", "data.label": "label"}
    settings |= {"data.test-share": 0, "data.subject-column": "mrn"}
    cluster.init(SITES, **settings, fedup__budget=1000)
    cluster.start_server()
    cluster.start_site(ANN)
    cluster.start_site(BOB, "--privacy-budget=5")
    complaint = cluster.until(lambda: cluster.events("server", "bad-data"))[0]["message"]
    assert 'site "bob"' in complaint and "row700" not in complaint
    assert "row700" in cluster.events(BOB, "bad-data")[0]["message"]
    bobs.write_bytes(good)
    cluster.until(lambda: cluster.events("server", "waiting"))

    def predicted():
        table = {f"p{n}": column for n, column in enumerate(x.reshape(-1, 64).T)}
        return fedunlearn.Run(cluster.folder / "run").predict(table).argmax(1)

    before, trained = predicted(), cluster.status().model_sha256
    receipt = cluster.service(lambda service: service.forget(label=3))
    assert (receipt.guarantee, receipt.details["filter"], receipt.details["releases"]) == ("suppressed", "fitted", 2)
    assert "operating system" in receipt.details["noise"]
    assert (before[y == 3] == 3).mean() > 0.6 and 3 not in predicted()
    cluster.service(lambda service: service.restore(receipt.id))
    assert cluster.status().model_sha256 == trained and (predicted() == before).all()

    cluster.kill(BOB)
    found = cluster.service(lambda service: service.locate(subject=PATIENT))
    assert (found.clients[ANN].rows, list(found.unanswered)) == (3, [BOB])
    assert len(found.versions) == 6  # four rounds, the suppression and its restore
    waiting = cluster.service(lambda service: service.wait(service.submit(ForgetRequest(subjects=[PATIENT])).id))
    assert waiting.state == "queued" and BOB in waiting.waits_for and cluster.status().model_sha256 == trained
    cluster.start_site(BOB, "--privacy-budget=5")
    cluster.until(lambda: cluster.status().requests[-1].finished)
    page = cluster.service(lambda service: service.certificate(waiting.id))
    assert "3 records at &#34;bob&#34;" in page and "exactly" in page and PATIENT not in page
    assert {*files_with(PATIENT, tmp_path)} == {"ann.csv", "bob.csv"}
    with pytest.raises(Refused, match='no row "row9999"'):
        cluster.service(lambda service: service.forget(ANN, samples=["row9999"]))
    (tmp_path / "rows.txt").write_text("".join(f"row{n}\n" for n in range(100)))
    rows = ("--client", ANN, "--samples", "rows.txt", "--method", "retrain", "--json")
    assert cluster.command("forget", cluster.url, *rows)["guarantee"] == "exact"
    (tmp_path / "people.txt").write_text(PATIENT)
    settings |= {"data.source": "data", "exclude-samples": f"{ANN}:rows.txt", "exclude-subjects": "people.txt"}
    simulated = fedunlearn.train(out=tmp_path / "without", settings=settings, home=tmp_path)
    assert trained != cluster.status().model_sha256 == simulated.model_sha256

    receipt = cluster.service(lambda service: service.forget(label=5))  # a new model needs new releases
    assert (receipt.details["releases"], receipt.details["missing"]) == (1, [BOB])
    assert "past its budget of 5" in cluster.events(BOB, "declined")[-1]["message"]
    assert len(json.loads((cluster.bundles[ANN] / "state" / "privacy.json").read_text())) == 2
    receipt = cluster.service(lambda service: service.forget(BOB, samples=["row800", "row801"], replay=1))
    assert (receipt.method, receipt.details["checked"]) == ("lmcleaner", True)
    assert fedunlearn.Run(cluster.folder / "run").verify().ok


def test_a_purge_run_forgets_a_site_exactly(cluster, deal, tmp_path):
    x, y = deal(*SITES)
    np.savez(tmp_path / "transfer.npz", x=x[:250])
    np.savez(tmp_path / "test.npz", x=x[250:], y=y[250:])
    settings = {"strategy": "purge", "purge.transfer": "transfer.npz", "purge.students": 2, "data.test": "test.npz"}
    settings |= {"purge.teacher-epochs": 10, "purge.student-epochs": 20}
    cluster.init(SITES, **settings)
    cluster.start_server()
    for site in SITES:
        cluster.start_site(site)
    cluster.until(lambda: cluster.events("server", "waiting"))
    trained = cluster.status()
    assert trained.accuracy > 0.7
    assert "fixed" in cluster.command("deploy", "add", cluster.folder, "--site", "late", machine="server", code=2)

    cluster.stop(*SITES)
    receipt = cluster.service(lambda service: service.forget(BOB))
    settings |= {"data.source": "data", "exclude": BOB}
    simulated = fedunlearn.train(out=tmp_path / "without", settings=settings, home=tmp_path)
    assert (receipt.method, receipt.guarantee) == ("purge", "exact")
    assert trained.model_sha256 != receipt.model_after == simulated.model_sha256


def test_requests_are_served_after_training_has_failed_and_while_the_server_is_down(cluster, deal, tmp_path):
    deal(*SITES)
    (tmp_path / "own.py").write_text("def loss(logits, y):\n    return 0 * logits.sum() + 1e7\n")
    cluster.init(SITES, local__loss="own:loss")
    cluster.start_server()
    for site in SITES:
        cluster.start_site(site)
    cluster.until(lambda: cluster.events("server", "waiting"))
    assert "diverged" in cluster.events("server", "training-failed")[0]["message"]
    assert "already running" in cluster.command("deploy", "server", cluster.folder, machine="server", code=2)
    assert cluster.service(lambda service: service.forget(BOB, dry_run=True)).state == "dry-run"

    cluster.stop("server")
    assert not (cluster.folder / "scratch").exists()
    assert fedunlearn.Run(cluster.folder / "run").forget(BOB).state == "done"
