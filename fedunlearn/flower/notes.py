"""What the server and a wrapped ClientApp add to the app's own messages. Each side takes it out on arrival."""

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel

KEY = "fedunlearn"
OLDER_API = ("fitins.config", "evaluateins.config", "fitres.metrics")
"""The only records that Flower's older API passes on, so there the note goes into one of these."""


class Directions(BaseModel, frozen=True):
    """How a client is to take one message."""

    lineage: str = ""
    """The training run that the message belongs to. A client keeps its `Context.state` apart for each."""
    keep: tuple[str, ...] = ()
    """The other lineages whose state may still be needed."""
    omitted: tuple[str, ...] = ()
    """The record ids that it must leave out, as hashes under `id_key`."""
    id_key: str = ""
    named: tuple[str, ...] = ()
    """Those of them that it must confirm that it has."""
    fresh_noise: bool = False
    """Whether a generator that the app seeded at its start may repeat the noise of an earlier round."""
    draw: int | None = None
    """A number from which to seed the global generators, while the server checks whether the client is reproducible."""


class Remarks(BaseModel, frozen=True):
    """What a client found out about itself while it trained."""

    keeps_state: bool = False
    leaves_out_rows: bool = False


def attach(content: RecordDict, note: BaseModel) -> RecordDict:
    """Copy a message's content, with the note added."""
    name = next((name for name in OLDER_API if name in content), KEY)
    record = ConfigRecord({**content.config_records.get(name, ConfigRecord()), KEY: note.model_dump_json()})
    return RecordDict({**content, name: record})


def detach[N: BaseModel](content: RecordDict, kind: type[N]) -> tuple[RecordDict, N | None]:
    """Give a message's content without its note, and the note. Raises ValueError on a malformed one."""
    name = next((name for name in (*OLDER_API, KEY) if KEY in content.config_records.get(name, ())), None)
    if name is None:
        return content, None
    fields = dict(content.config_records[name])
    note, rest = kind.model_validate_json(str(fields.pop(KEY))), RecordDict({**content, name: ConfigRecord(fields)})
    if name == KEY:
        del rest[KEY]
    return rest, note
