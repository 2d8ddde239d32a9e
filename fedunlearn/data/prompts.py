"""Plain text, or prompts and responses, as a language model's rows."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import tokens
from fedunlearn.core.schema import Column, Schema
from fedunlearn.data.targets import Targets
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import hub, tabular, text
from fedunlearn.standalone.table import Columns, Table
from fedunlearn.system.console import logger

AFTER_PROMPT = "\n"


class NextTokens(Targets):
    """The response, or all of a text but its first token; and then the token that ends a text."""

    def refuse_doubts(self, tables: Sequence[Table], settings: Settings) -> None:
        if other := next((table for table in tables if not isinstance(table.x, Columns)), None):
            raise Refused(f"{other.origin} holds arrays or images, but a language model reads a table of text.")

    def describe(self, inputs: Schema, table: Table, settings: Settings) -> Schema:
        return inputs.model_copy(update={"shape": (0,)})  # padding costs nothing, so no length is asked for

    def agree(self, agreed: Schema, parts: Sequence[tuple[str, Schema]], settings: Settings) -> Schema:
        shape = settings.data.shape or (min(text.MAX_TOKENS, positions(settings.model.pretrained)),)
        targets = (Column(name=settings.data.response, role="text"),) if settings.data.response else ()
        return agreed.model_copy(update={"shape": shape, "targets": targets})

    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        length = schema.shape[0]
        rows, cut = np.empty((len(table), length), np.int64), 0
        for start in range(0, len(table), text.BATCH):
            for number, (given, answer) in enumerate(
                _pairs(table.take(slice(start, start + text.BATCH)), schema), start
            ):
                if len(answer) < 1 + bool(schema.targets):
                    raise Refused(f"{table.place(number)} has no text to learn. Add some, or remove the row.")
                if len(given) >= length:
                    raise Refused(f"{table.place(number)} has a prompt of {len(given)} tokens. {_raise_shape(length)}")
                rows[number], cut = tokens.row(given, answer, length), cut + (len(given) + len(answer) > length)
        if cut:
            logger.warning("%d rows of %s are cut short. %s", cut, table.origin, _raise_shape(length))
        return rows


def positions(name: str) -> int:
    """Find how many tokens a model reads at most."""
    return int(getattr(_config(name), "max_position_embeddings", 1 << 24))


def vocabulary(schema: Schema) -> int:
    assert schema.tokens
    return int(_config(schema.tokens.tokenizer).vocab_size)


@cache
def _config(name: str) -> Any:
    with hub.loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()


def tokenizer(schema: Schema) -> Any:
    assert schema.tokens
    loaded = hub.tokenizer(schema.tokens.tokenizer)
    if loaded.eos_token_id is None:
        raise Refused(f'"{schema.tokens.tokenizer}" has no token that ends a text, so it is no causal language model.')
    return loaded


def given_tokens(texts: Sequence[str], schema: Schema) -> list[list[int]]:
    """Tokenize prompts, or the starts of texts, after the token that the tokenizer begins each text with, if any."""
    own = tokenizer(schema)
    start = [token for token in own("")["input_ids"][:1] if token == own.bos_token_id]
    return [start + ids for ids in _ids([line + AFTER_PROMPT * bool(schema.targets) for line in texts], schema)]


def answer_tokens(texts: Sequence[str], schema: Schema) -> list[list[int]]:
    end = tokenizer(schema).eos_token_id
    return [[*ids, end] for ids in _ids(texts, schema)]


def decoded(rows: Sequence[list[int]], schema: Schema) -> list[str]:
    return [tokenizer(schema).decode(ids, skip_special_tokens=True) for ids in rows]


def prompts_of(table: Table, schema: Schema) -> list[list[int]]:
    """Tokenize the rows to generate from. They need no response."""
    columns = schema.columns[:1] if schema.targets else schema.columns
    found = given_tokens(_texts(table, schema, columns), schema)
    for number, given in enumerate(found):
        if not 0 < len(given) < schema.shape[0]:
            raise Refused(f"{table.place(number)} has {len(given)} tokens, and needs from 1 to {schema.shape[0] - 1}.")
    return found


def _pairs(table: Table, schema: Schema) -> list[tuple[list[int], list[int]]]:
    if schema.targets:
        prompts, responses = (_texts(table, schema, [column]) for column in schema.columns)
        return list(zip(given_tokens(prompts, schema), answer_tokens(responses, schema), strict=True))
    end, whole = tokenizer(schema).eos_token_id, given_tokens(_texts(table, schema, schema.columns), schema)
    return [(ids[:1], [*ids, end][1:]) for ids in whole]


def _texts(table: Table, schema: Schema, columns: Sequence[Column]) -> list[str]:
    if not isinstance(table.x, Columns):
        raise Refused(f"{table.origin} holds arrays or images, but a language model reads text.")
    found = tabular.find(table, table.x, schema.model_copy(update={"columns": columns}))
    return list(text.joined(found).to_pylist())


def _ids(texts: Sequence[str], schema: Schema) -> list[list[int]]:
    """Tokenize. A text that spells out a special token stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return list(tokenizer(schema)(list(texts), **options)["input_ids"]) if texts else []


def _raise_shape(length: int) -> str:
    return f"A row holds {length} tokens, which data.shape can raise in a new run."
