"""Agreeing on the schema again without what has been erased, so that a leaver's labels and scaling go with it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from fedunlearn.core import state_dicts
from fedunlearn.core.messages import Described, Redescribe
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data import agreement, encoding, labels
from fedunlearn.data.source import test_file
from fedunlearn.data.sources import is_separate, open_source
from fedunlearn.standalone import text
from fedunlearn.storage import seal
from fedunlearn.storage.folder import RunFolder, site_folder
from fedunlearn.storage.request import Request
from fedunlearn.storage.store import Staged
from fedunlearn.strategies import calls, starting
from fedunlearn.strategies.backend import Backend
from fedunlearn.system import compute
from fedunlearn.system.console import logger

MAX_CLASSES, MAX_NAME_LENGTH = 10_000, 1000
"""The limits on a site's description. Its classes widen the model, and so every update that is logged."""


@dataclass(frozen=True)
class Agreement:
    schema: Schema | None
    """The schema had the erased data never been there, or None where that could not be found out."""
    descriptions: Sequence[Staged] = ()
    """The descriptions that clients gave anew."""


def agree_again(folder: RunFolder, backend: Backend, request: Request, afresh: bool) -> Agreement:
    """Agree on the schema without the target. Other clients' stored descriptions serve, unless `afresh`."""
    manifest, settings, schema = folder.manifest, folder.settings, folder.config.data
    if manifest.wrapped or settings.data.reference or (manifest.deployed and encoding.stated(settings)):
        return Agreement(schema)
    stored = {record.key: Schema(**record.notes) for record in folder.store.all(seal.DESCRIPTION)}
    try:
        if stored or manifest.deployed or is_separate(settings):
            return _among_clients(folder, backend, request, stored, afresh)
        return Agreement(_of_the_whole(folder))
    except OSError, MemoryError:
        raise
    except Exception as error:  # its words may quote a client's cells, and a site can describe anything
        logger.warning("The schema could not be agreed again: %s", error)
        return Agreement(None)


def rebuilt(folder: RunFolder, schema: Schema) -> RunFolder:
    """View the run as it would read with its model built for `schema`."""
    with compute.reproducible(folder.settings):
        schema, model = starting.fitting_model(starting.stored_experiment(folder), schema, folder.config.data.classes)
        return folder.supposing(data=schema, layout=state_dicts.find_layout(model, encoding.example(schema)))


def unnamed(schema: Schema, kept: Collection[Label]) -> Schema:
    """Keep the same inputs and outputs, without the names of other classes than these."""
    return schema.model_copy(update={"classes": labels.unnamed(schema.classes, kept)})


def check_description(described: Described) -> None:
    """Raise ValueError on a description that no site should give."""
    schema = described.data
    if max(len(schema.classes), len(schema.targets)) > MAX_CLASSES:
        raise ValueError(f"it has over {MAX_CLASSES:,} classes. If that is right, set data.classes and data.shape")
    if any(size < 0 for size in schema.shape):
        raise ValueError("its rows have a negative size")
    if schema.tokens and any(size > text.MAX_TOKENS for size in schema.shape):
        raise ValueError(f"its text is longer than the {text.MAX_TOKENS} tokens that a site may ask for")
    names = (*map(str, schema.classes), *(column.name for column in (*schema.columns, *schema.targets)))
    if any(len(name) > MAX_NAME_LENGTH for name in names):
        raise ValueError(f"it has a label or a column name of over {MAX_NAME_LENGTH:,} characters")
    described.model_dump_json()  # raises ValueError on text that is not Unicode, which no ledger could hold


def _among_clients(
    folder: RunFolder, backend: Backend, request: Request, stored: dict[str, Schema], afresh: bool
) -> Agreement:
    manifest, schema = folder.manifest, folder.config.data
    clients = _staying(folder)
    outdated = set(clients if request.target.label else request.holders).intersection(clients)
    undescribed = set(clients).difference(stored)
    # A client that was away at the start had no say, but format 1 did not store who had.
    needed = (outdated - undescribed) | (undescribed - set(manifest.empty) if manifest.test_classes is None else set())
    asked = set(clients) if afresh else outdated | undescribed
    fresh = _ask(folder, backend, asked)
    if not needed <= fresh.keys():
        return Agreement(None)

    def agree() -> Schema:
        latest = stored | fresh
        return _agreed(folder, [(client, latest[client]) for client in clients if client in latest])

    if unnamed(schema, (agreed := agree()).classes) != schema:  # a label is about to go, which another may have by now
        fresh |= _ask(folder, backend, set(clients) - asked)
        agreed = agree()
    return Agreement(agreed, [seal.stage_description(folder.store, *pair) for pair in fresh.items()])


def _of_the_whole(folder: RunFolder) -> Schema:
    config, servers = folder.config, folder.manifest.test_classes or ()
    all_classes = len(config.data.positions(servers)) == len(config.data.classes)
    if all_classes and not (config.data.columns or config.data.targets or config.data.resized):
        return config.data  # the server's own rows say it all
    omitted = folder.exclusions().omissions(_staying(folder), Redescribe().repeats)
    source = open_source(config.settings, config.home)
    described = source.describe_whole(config.data, omitted, partial(site_folder, folder.path))
    assert described
    return _agreed(folder, [("the data", described)])


def _ask(folder: RunFolder, backend: Backend, clients: Collection[str]) -> dict[str, Schema]:
    tasks = dict.fromkeys(clients, Redescribe())
    answers = calls.ask(folder, backend, tasks, check_description).usable
    return {client: reply.data for client, reply in answers.items()}


def _agreed(folder: RunFolder, parts: Sequence[tuple[str, Schema]]) -> Schema:
    """Agree on a schema from descriptions. An erasure takes classes away, and never adds one."""
    config, test_classes = folder.config, folder.manifest.test_classes
    if test_classes is None:
        test_classes = encoding.classes_of([test_file(config.settings, config.home)], config.settings)
    known = set(map(str, config.data.classes))
    parts = [
        (name, own.model_copy(update={"classes": tuple(label for label in own.classes if str(label) in known)}))
        for name, own in parts
    ]
    settings, version = agreement.keeping_roles(config.settings, config.data), config.data.encoder_version
    agreed = encoding.agree(parts, settings, test_classes, config.data.classes, starting=False, version=version)
    kept = config.data.model_dump(include={"source_sha256", "encoder_version", "roles_version"})
    return agreed.model_copy(update=kept)


def _staying(folder: RunFolder) -> list[str]:
    """List the clients that stay, in the roster's order, which breaks ties. An empty one may have held-out rows."""
    exclusions, empty = folder.exclusions(), set(folder.manifest.empty)
    return [c for c, now in exclusions.states.items() if c in exclusions.retained or (c in empty and now == "active")]
