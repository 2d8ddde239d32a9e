"""Learning the data's shape and classes, for a server that has no data."""

import logging
import time

from flwr.app import Message, RecordDict

from fedunlearn import wire
from fedunlearn.data import encoding, sources, text
from fedunlearn.data.schema import Label, Schema, Tokens
from fedunlearn.data.sources import Survey
from fedunlearn.deployment.description import Describe, Described
from fedunlearn.errors import Refused
from fedunlearn.federation import POLL_SECONDS
from fedunlearn.settings.definition import Settings, comma_list
from fedunlearn.settings.loading import Experiment
from strategies.calls import LONGEST_REASON
from strategies.deployed.grid import GRACE_SECONDS, say_awaited
from strategies.deployed.switchboard import Outcome, Switchboard

logger = logging.getLogger("fedunlearn")

RETRY_SECONDS = 5.0
MOST_CLASSES, LONGEST_NAME = 10_000, 1000
"""In a site's description. Its classes widen the model, and so every update that is logged."""


def survey(experiment: Experiment, sites: Switchboard) -> Survey:
    """No site counts as empty, since any may get rows later."""
    schema = sources.public_schema(experiment.settings) or _ask_until_agreed(experiment, sites)
    return Survey(schema, list(sites.lines), [])


def _ask_until_agreed(experiment: Experiment, sites: Switchboard) -> Schema:
    """A bad file is for its site to mend, so the server says what is wrong and asks again."""
    settings = experiment.settings
    test = sources.test_file(settings, experiment.home)
    test_classes = encoding.describe(test, settings).classes if test else ()
    content, said = wire.encode(Describe(settings=settings)), None
    while True:
        present, quorum = _await_sites(settings, sites)
        messages = dict.fromkeys(present, Message(content, 1, Describe.message_type))
        parts, problems = [], []
        for client, outcome in sorted(sites.exchange(messages, settings.timeout).items()):
            try:
                parts += [(f'site "{client}"', schema) for schema in _described(outcome).parts]
            except ValueError as error:
                problems.append(f'site "{client}": {str(error)[:LONGEST_REASON]}')
        try:
            if len(present) - len(problems) >= quorum:
                return _agree(parts, test_classes, settings)
        except Refused as error:
            problems.append(str(error)[: 5 * LONGEST_REASON])
        except Exception as error:  # a site can describe what no file could hold
            problems.append(f"the sites' descriptions make no sense ({type(error).__name__})")
        if problems != said:
            logger.error("Training cannot begin: %s", "; ".join(problems), extra={"fields": {"event": "bad-data"}})
        said = problems
        time.sleep(RETRY_SECONDS)


def _agree(parts: list[tuple[str, Schema]], test_classes: tuple[Label, ...], settings: Settings) -> Schema:
    """Of the test rows only the labels count, as in a simulation. A tokenizer is never a site's to name."""
    labelled = [(origin, part.model_copy(update={"classes": test_classes})) for origin, part in parts if part.classes]
    schema = encoding.agree([*parts, *labelled[:1]], settings)
    return schema.model_copy(update={"tokens": schema.tokens and Tokens(tokenizer=settings.model.pretrained)})


def _await_sites(settings: Settings, sites: Switchboard) -> tuple[set[str], int]:
    """Those online once there are enough, and how many are enough."""
    awaited, enough_since = None, time.monotonic()
    while True:
        named = set(sites.lines).difference(comma_list(settings.exclude))
        present, quorum = sites.online() & named, sites.config.quorum(len(named), begun=False)
        if present == named or (len(present) >= quorum and time.monotonic() - enough_since > GRACE_SECONDS):
            return present, quorum
        if len(present) < quorum:
            enough_since = time.monotonic()
            if awaited != (awaited := named - present):
                say_awaited(awaited)
        time.sleep(POLL_SECONDS)


def _described(outcome: Outcome) -> Described:
    if not isinstance(outcome, RecordDict):
        raise ValueError(outcome)
    described = wire.decode(outcome, Described)
    labels = {str(label) for part in described.parts for label in part.classes}
    if len(labels) > MOST_CLASSES:
        raise ValueError(f"it has over {MOST_CLASSES:,} classes. If that is right, set data.classes and data.shape")
    if any(size < 0 for part in described.parts for size in part.shape):
        raise ValueError("its rows have a negative size")
    if any(size > text.LONGEST for part in described.parts if part.tokens for size in part.shape):
        raise ValueError(f"its text is longer than the {text.LONGEST} tokens that a site may ask for")
    if any(len(name) > LONGEST_NAME for name in (*labels, *(c.name for p in described.parts for c in p.columns))):
        raise ValueError(f"it has a label or a column name of over {LONGEST_NAME:,} characters")
    described.model_dump_json()  # raises ValueError on text that is not Unicode, which no manifest could hold
    return described
