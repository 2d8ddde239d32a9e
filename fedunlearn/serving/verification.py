"""Checking one receipt, or a whole run, against a public key."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel

from fedunlearn.core import keyed_ids
from fedunlearn.core.keyed_ids import IdKind
from fedunlearn.errors import Damaged, FedUnlearnError, Refused
from fedunlearn.serving.certificate import page as certificate
from fedunlearn.serving.served_hash import served_sha256
from fedunlearn.standalone import resources
from fedunlearn.storage import receipts
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import client_source

RUN_CHECKS = (
    "Each receipt was signed with this key, and has not been changed.",
    "The receipts form one chain, with none missing.",
    "Each stored file has the hash that the ledger gives it, and so has the served model.",
    "Nothing that is stored was made from an erased client.",
)
SEALED = "The seal ties the served model, the settings and the ledger's records to the last receipt."
UNSEALED = "This run is too old to have a seal, so only its last receipt vouches for the served model."
NOT_MEASURED = "Not checked: how well the model has forgotten, which `audit` measures, or any copy kept elsewhere."
ALONE = "Not checked: the run itself, or whether a later request has undone this one."


class Verification(BaseModel, frozen=True):
    ok: bool
    problems: list[str]
    checked: list[str] = []
    """What was checked, and what was not, in sentences."""
    receipts: int
    files: int = 0
    head: str
    """The hash of the last receipt. Kept elsewhere, it shows later that none up to it was changed or removed."""

    def also(self, check: str, problems: Sequence[str]) -> Verification:
        """Add one more check, with whatever it found wrong."""
        found = {"problems": [*self.problems, *problems], "checked": [*self.checked[:-1], check, *self.checked[-1:]]}
        return self.model_copy(update=found | {"ok": self.ok and not problems})


@dataclass(frozen=True)
class Claim:
    """That a receipt is about these people or rows."""

    ids: Sequence[str]
    kind: IdKind
    id_key: str

    def checked(self, verdict: Verification, signed: Sequence[dict[str, Any]]) -> Verification:
        """Add the claim to a verdict. A receipt does not say how its run compares subjects, so both ways are tried."""
        parts = ("subjects",) if self.kind == "subject" else ("samples", "transfer_rows")
        done = [r for r in signed if r.get("state") == "done" and r.get("action") == "forget"] if verdict.ok else []
        named = {name: r["id"] for r in done for part in parts for name in r["target"].get(part, ())}
        forms = [[keyed_ids.spelling(i, exact) for i in self.ids] for exact in (True, False)]
        hashes = [keyed_ids.hashed(form, self.kind, self.id_key) for form in forms[: 1 + (self.kind == "subject")]]
        found = [next(filter(None, map(named.get, own)), None) for own in zip(self.ids, *hashes, strict=True)]
        if missing := found.count(None):
            problem = f"no finished request to forget names {missing} of the {len(found)} ids, under this id key."
            return verdict.also("Whom it is about.", [problem] * verdict.ok)
        return verdict.also(f"Receipt {', '.join(sorted(set(map(str, found))))} is about the id that was given.", [])


def verify_receipt(path: Path, key: Ed25519PublicKey, claim: Claim | None = None) -> Verification:
    """Check a receipt's JSON, or a certificate."""
    try:
        text = resources.read_text(path, 128 * resources.MIB)
        page = certificate.parts(text) if path.suffix.lower() == ".html" else None
        receipt = page[0] if page else dict(json.loads(text))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise Refused(f"cannot read a receipt from {path}: {error}.") from None
    problems = list(_signature_problems(receipt, key))
    checked = [f"Receipt {receipt.get('id')} was signed with this key, and has not been changed.", ALONE]
    verdict = Verification(
        ok=not problems, problems=problems, checked=checked, receipts=1, head=receipts.digest(receipt)
    )
    if page:
        edited = not receipts.is_signature(page[2], page[1], key)
        problem = "the certificate's text was edited, or was not signed with this key."
        verdict = verdict.also("The same holds for all the text of the certificate.", [problem] * edited)
    return claim.checked(verdict, [receipt]) if claim else verdict


def verify_run(
    folder: RunFolder, public_key: str | Path | None = None, head: str | None = None, claim: Claim | None = None
) -> Verification:
    """Check a run's receipts, files, state and seal. `head` is one that an earlier verdict gave."""
    key = receipts.public_key(Path(public_key or folder.path / receipts.PUBLIC_KEY))
    try:
        with folder.database.transaction(write=False):
            stored = [dict(json.loads(body)) for body in folder.requests.bodies()]
            signed = [r for r in stored if r.get("signature") or r.get("state") not in ("queued", "running")]
            problems = [problem for receipt in signed for problem in _signature_problems(receipt, key)]
            foreign = [r for r in signed if r.get("run") != folder.config.run]
            problems += [f"receipt {r.get('id')} is of another run." for r in foreign]
            problems += _chain_problems(folder, signed, head)
            problems += _file_problems(folder)
            problems += [] if problems else _state_problems(folder)
            problems += folder.seal_problems(key)
            files = sum(a.file is not None for a in folder.store.all())
            last = receipts.head(folder.database)
            checked = [*RUN_CHECKS, SEALED if folder.database.fact("seal") else UNSEALED]
            checked += [*["The chain has a receipt with the hash that was given."] * bool(head), NOT_MEASURED]
            counts = {"receipts": len(signed), "files": files}
            verdict = Verification(ok=not problems, problems=problems, checked=checked, head=last, **counts)
            return claim.checked(verdict, signed) if claim else verdict
    except (sqlite3.DatabaseError, Damaged) as error:
        problem = str(error) if isinstance(error, Damaged) else f"{folder.database.path} is damaged: {error}."
        return Verification(ok=False, problems=[problem], receipts=0, head="")


def _signature_problems(receipt: dict[str, Any], key: Ed25519PublicKey) -> Iterator[str]:
    if not receipts.signed_by(receipt, key):
        yield f"receipt {receipt.get('id')} was edited, or was not signed with this key."


def _chain_problems(folder: RunFolder, signed: list[dict[str, Any]], known_head: str | None) -> Iterator[str]:
    digests = {receipts.FIRST, *map(receipts.digest, signed)}
    links = [receipt.get("previous") for receipt in signed]
    for receipt in signed:
        if receipt.get("previous") not in digests:
            yield f"the receipt before {receipt.get('id')} was removed or edited."
    if len(set(links)) < len(links):
        yield "the chain of receipts forks."
    if receipts.head(folder.database) not in digests.difference(links):
        yield "the last receipt was removed or edited."
    if known_head and known_head not in digests:
        yield f"no receipt has the hash {known_head}: the chain was cut back or rewritten."


def _file_problems(folder: RunFolder) -> Iterator[str]:
    for artefact in folder.store.all():
        try:
            if artefact.file:
                folder.store.checked_path(artefact)
        except FedUnlearnError as error:
            yield str(error)
    # A live or interrupted process leaves files that are not named yet, and deletes them before signing.
    if not folder.is_locked() and not folder.requests.waiting():
        newest = folder.database.path.stat().st_mtime_ns
        unfinished = f"updates-{len(folder.store.all('updates')) + 1}-"  # written while the last round was published
        for path in folder.store.strays():
            if path.stat().st_mtime_ns < newest and not path.name.startswith(unfinished):
                yield f"{path} is not named in the ledger, and may hold old state. The next train or forget deletes it."


def _state_problems(folder: RunFolder) -> Iterator[str]:
    found, recorded = served_sha256(folder), folder.database.fact("served")
    withdrawing = recorded and recorded["sha256"] is None and folder.requests.waiting()
    if recorded and not withdrawing and found != recorded["sha256"]:
        yield "the stored model is not the one whose hash the ledger gives."
    for request in folder.exclusions().erasures:
        for client in request.target.whole_clients if request.state == "done" else ():
            if remains := folder.store.made_from(client_source(client)):
                yield f'receipt {request.id} says that client "{client}" is erased, but {remains[0]} was made from it.'
