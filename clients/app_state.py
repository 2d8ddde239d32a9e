"""What a wrapped client keeps in Flower's `Context.state`: the app's own records for each lineage, and a key."""

import hmac
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import ConfigRecord, RecordDict

from fedunlearn.flower.notes import Directions
from fedunlearn.flower.records import to_json

LINEAGE, KEY, PUT_AWAY = "fedunlearn lineage", "fedunlearn key", "fedunlearn/"
"""The record that says whose the app's own records are, that of the key, and the prefix of other lineages' records."""


@contextmanager
def lineage(state: RecordDict, directions: Directions) -> Iterator[None]:
    """Show the app the state of the message's lineage alone, and delete that of lineages which are no longer needed."""
    last = str(state.pop(LINEAGE)["name"]) if LINEAGE in state else ""
    others = {KEY: state.pop(KEY)} if KEY in state else {}
    stored = {n if n.startswith(PUT_AWAY) else f"{PUT_AWAY}{last}/{n}": state.pop(n) for n in list(state)}
    for name, record in stored.items():
        _, whose, own = name.split("/", 2)
        if whose == directions.lineage:
            state[own] = record
        elif whose in directions.keep:
            others[name] = record
    try:
        yield
    finally:
        state.update(others | ({LINEAGE: ConfigRecord({"name": directions.lineage})} if directions.lineage else {}))


def private_seed(state: RecordDict, draw: int | None, content: RecordDict) -> bytes | None:
    """Derive the seed of a numbered draw, if one is asked for.

    The app's random numbers may be privacy noise. So the server cannot work the seed out, and any other message gets
    another.
    """
    if draw is None:
        return None
    key = str(state.setdefault(KEY, ConfigRecord({"key": secrets.token_hex(32)}))["key"])
    message = json.dumps([draw, {name: to_json(record) for name, record in content.items()}], sort_keys=True)
    return hmac.digest(key.encode(), message.encode(), "sha256")
