"""Making a certificate, and taking one apart to check it."""

import json
import re
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jinja2 import Environment, StrictUndefined

from fedunlearn.errors import Refused
from fedunlearn.serving.certificate.sentences import Account, listed, when
from fedunlearn.serving.certificate.template import PAGE
from fedunlearn.storage import history, receipts
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import now

SIGNATURE = "<!-- Ed25519 signature of all that comes before this line: "
RECEIPT = re.compile(r'<script type="application/json" id="receipt">([^<]*)</script>')


def certificate(folder: RunFolder, request_id: str) -> str:
    """Write the signed page for a finished request. The id of its commit, restore or follow-up gives the same."""
    with folder.database.transaction(write=False):
        request = folder.requests.get(request_id)
        request = folder.requests.get(request.refers_to) if request.refers_to else request
        account = Account(request, folder.exclusions(), history.read(folder))
    if request.state != "done":
        why = request.error or request.waits_for or "its turn has not come."
        raise Refused(f"request {request.id} is {request.state}, so there is nothing to certify: {why}")
    if request.guarantee == "none":
        raise Refused(f"request {request.id} used a method for comparison, which erases nothing.")
    folder.require_sealed()
    key, receipt = folder.signing_key, json.loads(request.model_dump_json())
    if not receipts.signed_by(receipt, key.public_key()):
        raise Refused(f"receipt {request.id} was edited, or was not signed with this run's key.")
    page = Environment(autoescape=True, undefined=StrictUndefined, keep_trailing_newline=True).from_string(PAGE)
    text = page.render(
        request=request,
        receipt=receipt,
        title=account.title,
        summary=account.summary,
        warnings=list(account.warnings()),
        asked=account.asked,
        hashes=listed(request.target.client_rows or request.target.transfer_rows or ()),
        sections={
            "What was done": list(account.done()),
            "What is promised, and what is not": list(account.promised()),
            "What remains, and where": list(account.remains()),
        },
        issued=when(now()),
        asked_at=when(request.asked_at),
        finished_at=when(request.finished_at),
        digest=receipts.digest(receipt),
        public_key=key.public_key()
        .public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        .decode()
        .split("\n")[1],
    )
    return f"{text}{SIGNATURE}{key.sign(text.encode()).hex()} -->\n"


def parts(page: str) -> tuple[dict[str, Any], bytes, str]:
    """Split a certificate into its receipt, its signed bytes and their signature. Raises ValueError on another page."""
    text, _, last_line = page.rpartition(SIGNATURE)
    if not (found := RECEIPT.search(text)):
        raise ValueError("it is not a certificate")
    return dict(json.loads(found[1])), text.encode(), last_line.strip().removesuffix(" -->")
