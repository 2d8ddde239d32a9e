"""What a privacy officer asks for: where a person is, which copies must go, and a page to file."""

import shutil
import threading

import httpx
import pytest
from playwright.sync_api import sync_playwright

import fedunlearn
from fedunlearn.serving.verification import Claim, verify_receipt
from fedunlearn.storage import receipts, tokens
from fedunlearn.storage.request import Target
from fedunlearn.strategies.admission import Admission
from fedunlearn.strategies.loop import Loop
from tests.service.test_service import service
from tests.visits import PATIENT, VISITS, visits

MARKUP = "<img src=x onerror=document.title='run'></script>"


def numbers(versions):
    return [version.number for version in versions]


def test_the_history_says_which_exports_and_downloads_learnt_from_whom(clinics):
    project = clinics(data__test_share=0)
    run = project.train(rounds=3)
    run.export(project.home / "early.safetensors")
    project.admit(b=visits("late", 2, "late"))
    project.train(run.path, rounds=5)
    with service(run) as url:
        remote = fedunlearn.Client(url, tokens.operator_token(run.folder))
        remote.weights()
        assert numbers(remote.locate(subject="late").versions) == [5, 6]
        assert (
            numbers(remote.locate(subject=PATIENT).versions) == numbers(remote.locate("e").versions) == [2, 3, 4, 5, 6]
        )
        late = run.forget(subject="late")
        withdrawn = [version for version in remote.history().versions if version.withdraw]
        assert numbers(withdrawn) == [5, 6] and [copy.kind for copy in withdrawn[1].copies] == ["download"]
        page = remote.certificate(late.id)
        assert "version 6, downloaded" in page and "early.safetensors" not in page
        own = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {tokens.issue(run.folder, 'b')}"})
        calls = [own.post(f"/v1/{path}", json={"subjects": ["late"]}) for path in ("requests", "locate", "hashes")]
        assert [call.status_code for call in (*calls, own.get(f"/v1/requests/{late.id}"))] == [403] * 4
    held = run.forget("e", hold=True)
    assert numbers(run.locate("e").versions) == [2, 3, 4, 5, 6, 7] and "on hold" in run.certificate(held.id)
    assert "early.safetensors" in run.certificate(held.id)
    run.restore(held.id)
    versions = run.history().versions
    assert numbers(v for v in versions if v.withdraw) == [5, 6] and versions[6].made_by == [late.id]
    assert [(v.model_sha256, v.number) for v in versions if v.served] == [(run.model_sha256, 9)]


def test_locate_asks_through_the_process_that_holds_the_run(clinics):
    run, answers = clinics().train(), []
    with run.folder.locked(), run._connect() as backend:
        wanted = Target(subjects=[PATIENT])
        asking = threading.Thread(target=lambda: answers.append(Admission(run.folder).locate(wanted)))
        asking.start()
        while asking.is_alive():
            Loop(run.folder, backend).serve()
    assert answers == [run.locate(subject=PATIENT)] and answers[0].clients.keys() == VISITS.keys()


def test_the_commands_from_a_list_of_people_to_a_checked_certificate(clinics, cli, tmp_path):
    run = clinics().train()
    (tmp_path / "people.csv").write_text(f"MRN\r\n{PATIENT}\r\nnobody\r\n")
    said = cli("forget", run.path, "--subjects", "people.csv", "--reference", "DSR-7")
    assert "Forgot 2 people" in said and '"d": 2 row(s)' in said and "nowhere  nobody" in said and PATIENT not in said
    assert cli("locate", run.path, "--subject", PATIENT, "--json")["clients"].keys() == VISITS.keys()
    assert "2 to 6, of rounds 1 to 5; WITHDRAW" in cli("history", run.path)
    cli("certificate", run.path, run.status().requests[0].id, "--out", "page.html")
    check = ("verify", "page.html", "--public-key", run.path / "public-key.pem", "--id-key", run.path / "id-key")
    said = cli(*check, "--subject", PATIENT)
    assert "all the text of the certificate" in said and "about the id" in said and "Not checked" in said
    assert "names 1 of the 1 ids" in cli(*check, "--subject", "MRN-480218", code=1)


@pytest.mark.parametrize("edit", [("exactly", "nearly"), ('"guarantee": "exact"', '"guarantee": "none"')])
def test_an_edited_certificate_does_not_verify(clinics, tmp_path, edit):
    run, file = clinics().train(rounds=2), tmp_path / "page.html"
    page, key = run.certificate(run.forget(subject=PATIENT).id, file), receipts.public_key(run.path / "public-key.pem")
    assert verify_receipt(file, key).ok and not verify_receipt(file, key, Claim([PATIENT], "subject", "00")).ok
    file.write_text(page.replace(*edit))
    assert edit[0] in page and not verify_receipt(file, key).ok


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed; .ci/system-packages installs it")
def test_the_certificate_in_a_browser_is_one_sheet_however_much_it_has_to_say(clinics, tmp_path):
    names = [f"St. Hildegard's University Hospital, site {number} <b>" for number in range(9)]
    run = clinics(rows={name: [*visits(name[-5]), *visits("p", 2, PATIENT)] for name in names}).train(rounds=8)
    for number in range(7):
        run.export(tmp_path / f"export {number}.safetensors")
    run.forget(names[0])
    receipt = run.forget(subject=[PATIENT, *map(str, range(1000, 2000))], reference=MARKUP, effort=1, hold=True)
    run.certificate(receipt.id, file := tmp_path / "page.html")
    quiet, requests = ["--disable-background-networking", "--disable-component-update", "--disable-quic"], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri(), timeout=120_000)
        assert requests == [file.as_uri()] and page.locator("img, b").count() == 0
        assert MARKUP in page.inner_text("body") and "1,001 people" in page.inner_text("body")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert [page.pdf(format=paper).count(b"/Type /Page\n") for paper in ("A4", "Letter")] == [1, 1]
