"""Schemathesis, against the service's own description."""

import os
import subprocess

from fedunlearn.storage import tokens
from tests.service.test_service import service

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


def test_no_call_that_the_description_allows_or_forbids_breaks_the_service(run, tmp_path, monkeypatch):
    for name in ("OPERATOR_RATE", "CLIENT_RATE"):
        monkeypatch.setattr(f"fedunlearn.service.access.{name}", 10**6)
    before = run.forget("0", replay=0, hold=True).model_after
    with service(run) as url:
        token = f"Authorization: Bearer {tokens.operator_token(run.folder)}"
        options = ["--checks", CHECKS, "--max-examples", "40", "--seed", "1", "--request-timeout", "60", "--no-color"]
        command = ["schemathesis", "run", f"{url}/openapi.json", "--header", token, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
    assert done.returncode == 0 and "Tested: 13" in done.stdout, done.stdout
    assert run.model_sha256 == before and run.verify().ok
