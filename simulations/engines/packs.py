"""Many messages in one Flower RecordDict, with the records that they share sent once."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from flwr.app import RecordDict

from fedunlearn import wire


@dataclass(frozen=True)
class Item:
    header: dict[str, str]
    content: RecordDict = field(default_factory=RecordDict)


def failure(code: int, reason: str) -> Item:
    """An answer that stands for a Flower error."""
    return Item({"code": str(code), "error": reason})


def pack(items: Sequence[Item]) -> RecordDict:
    records = {id(record): record for item in items for record in item.content.values()}
    keys = {identity: str(position) for position, identity in enumerate(records)}
    index = [[item.header, {name: keys[id(record)] for name, record in item.content.items()}] for item in items]
    return RecordDict(
        {keys[identity]: r for identity, r in records.items()} | {"index": wire.text_record(json.dumps(index))}
    )


def unpack(packed: RecordDict) -> list[Item]:
    return [
        Item(header, RecordDict({name: packed[key] for name, key in keys.items()}))
        for header, keys in json.loads(wire.text(packed, "index"))
    ]
