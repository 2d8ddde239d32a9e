"""The seal: a signature over all that the ledger says, and over the last receipt. It is renewed at each change.

Training makes no receipts, so the chain alone could not show that the model beside it is the one that it led to.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedunlearn.core.schema import Schema
from fedunlearn.settings.loading import fixed
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage import receipts
from fedunlearn.storage.database import Database
from fedunlearn.storage.manifest import IN_THE_LEDGER, Manifest
from fedunlearn.storage.store import Staged, Store, client_source

RUN, SCHEMA, SETTINGS, DESCRIPTION = "run", "schema", "settings", "description"
PROBLEMS = {
    "run": "the ledger is another run's.",
    "head": "the receipts are not those that the stored model was sealed with: one of the two is from another time.",
    "records": "the ledger's records are not those that were sealed.",
    "served": "the ledger names another model as served than the one that was sealed.",
    "applied": "the ledger says that a request was applied, or was not, against what was sealed.",
}
APPLIED = """SELECT body FROM requests WHERE body LIKE '%"signature":null%' AND body NOT LIKE '%"model_after":null%'"""
"""Requests that have their result and lack only a signature, which the next holder of the lock would give."""


def stage_schema(store: Store, config: RunConfig) -> Staged:
    return store.stage(RUN, SCHEMA, notes=config.model_dump(mode="json", include=IN_THE_LEDGER))


def stage_description(store: Store, client: str, described: Schema) -> Staged:
    """Stage what a client said of its rows. It lets the schema be agreed again while that client is away."""
    return store.stage(DESCRIPTION, client, None, [client_source(client)], described.model_dump(mode="json"))


def stage_start(store: Store, manifest: Manifest) -> list[Staged]:
    return [stage_schema(store, manifest.config), store.stage(RUN, SETTINGS, notes=_unchanging(manifest))]


def settings_sha256(store: Store) -> str:
    """Hash the settings that cannot change, the first roster and the schema, for a receipt."""
    return _sha256([dict(record.notes) for record in sorted(store.all(RUN), key=lambda record: record.key)])


def renew(database: Database, store: Store, run: str, key: Ed25519PrivateKey) -> None:
    sealed = _contents(database, run, store.tallies())
    database.set_fact("seal", sealed | {"signature": key.sign(receipts.canonical(sealed)).hex()})


def problems(database: Database, store: Store, manifest: Manifest, key: Ed25519PublicKey) -> Iterator[str]:
    sealed = database.fact("seal")
    if not sealed or not receipts.signed_by(sealed, key):
        yield "the ledger's seal is missing, was edited, or was not signed with this key."
        return
    for tallies in {store.recount(), store.tallies()}:
        found = _contents(database, manifest.config.run, tallies)
        if wrong := [problem for name, problem in PROBLEMS.items() if sealed.get(name) != found[name]]:
            yield from wrong
            return
    record, now = store.get(RUN, SETTINGS), _unchanging(manifest)
    started = dict(record.notes) if record else {}
    now["clients"] = now["clients"][: len(started.get("clients", ()))]  # sites may join
    for name in (name for name, value in started.items() if now.get(name) != value):
        yield f"run.json was edited: {name} is not what the run was started with."


def _contents(database: Database, run: str, tallies: tuple[int, int]) -> dict[str, Any]:
    served = database.fact("served") or {}
    return {
        "run": run,
        "head": receipts.head(database),
        "records": _sha256([f"{tally:x}" for tally in tallies]),
        "served": _sha256([served.get("sha256"), served.get("rounds")]),
        "applied": _sha256(database.execute(APPLIED)),
    }


def _unchanging(manifest: Manifest) -> dict[str, Any]:
    """List what a run may not change, by name, so that a later version's new settings do not count as edits."""
    started = manifest.model_dump(mode="json", exclude={"format", "config", "location"})
    return dict(json.loads(json.dumps(started | fixed(manifest.config.settings))))


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
