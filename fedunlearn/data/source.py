"""The interface of a source of clients' data, and the steps that all sources share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from fedunlearn.core.lazy import read_through
from fedunlearn.core.omitted import NOTHING, Omitted, RowNames
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data import encoding, files, labels, subjects
from fedunlearn.data.client_data import ClientData, FileData
from fedunlearn.data.functions import Function
from fedunlearn.data.overview import Use
from fedunlearn.data.row_index import RowIndex
from fedunlearn.settings.data import is_function
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import images
from fedunlearn.standalone.table import Contents, Table

State = Callable[[str], Path]
"""Each client's own folder."""


Excluded = Callable[[str], RowNames]
"""The rows that each client leaves out from the start."""


def nothing_excluded(client: str) -> RowNames:
    return NOTHING


@dataclass(frozen=True)
class Survey:
    """What is learnt of the data at the start of a run."""

    schema: Schema
    """It owes nothing to what the `exclude` settings name."""
    clients: list[str]
    empty: list[str]
    all_classes: tuple[Label, ...] = ()
    """With the labels that only the excluded have."""
    test_classes: tuple[Label, ...] = ()
    descriptions: Mapping[str, Schema] = field(default_factory=dict)
    """What each client said of its own rows, where each has its own."""
    row_indexes: Mapping[str, RowIndex] = field(default_factory=dict)
    uses: Sequence[Use] = ()
    """What each column is used for."""


class Source(Protocol):
    def survey(self, excluded: Excluded = nothing_excluded) -> Survey:
        """Read everything once, so that bad data is refused before a run is made."""

    def client_data(
        self, client: str, schema: Schema, state: Path | None = None, omitted: Omitted = NOTHING
    ) -> ClientData:
        """Read one client's rows. `state` is the client's own folder, once there is a run."""

    def owners(self, schema: Schema) -> Iterable[str]:
        """List the clients that have data of their own now. A source to which none can be added lists none."""

    def stamp(self, client: str) -> str:
        """Give a stamp that changes when the client's file does. It is empty where that cannot be told."""

    def describe_whole(self, schema: Schema, omitted: Mapping[str, Omitted], state: State) -> Schema | None:
        """Describe these clients' rows together, or give None where each describes its own."""

    def test(self, schema: Schema) -> Rows | None:
        """Give the server's test rows, or None where each client holds out its own."""

    def transfer(self, schema: Schema) -> Table | None:
        """Give the share of a split source that is set aside as transfer rows."""


def describe_file(path: Path, settings: Settings, excluded: RowNames = NOTHING) -> Schema:
    """Describe a site's data for `encoding.agree`. This is all that the site tells the server about it."""
    contents = files.read(path, settings.data)
    encoding.refuse_doubts([contents.rows, contents.test], settings)
    return describe_at_start(contents, settings, excluded)


def describe_at_start(contents: Contents, settings: Settings, excluded: RowNames) -> Schema:
    """Describe a party's data, without the rows and classes that the `exclude` settings name."""
    table, test = contents.rows, contents.test
    labelled = table.only(~subjects.named(table, excluded, settings.data))
    test = test and subjects.without(test, excluded, settings.data)
    inputs = labelled.only(~labels.among(labelled, settings.exclude_classes))
    images.refuse_dim(inputs, settings.data)
    return encoding.describe(inputs, settings, [labelled, test])


def reference_schema(settings: Settings) -> Schema | None:
    """Build the schema, where a public sample gives it."""
    if not settings.data.reference:
        return None
    path = Path(settings.data.reference)
    return encoding.agree([(path.name, describe_file(path, settings))], settings)


def test_file(settings: Settings, home: Path | None = None) -> Table | None:
    name = settings.data.test
    if not name:
        return None
    if is_function(name):
        return Function(name, home, settings).read().rows
    return files.read_test(name, settings.data)


def with_row_indexes(
    survey: Survey,
    settings: Settings,
    clients: Iterable[str],
    excluded: Excluded,
    read: Callable[[str, Omitted], FileData],
) -> Survey:
    """Add each client's row index to a survey, and note which clients have nothing to train on."""
    if settings.exclude_classes:
        survey.schema.require_classifier("exclude-classes")
    row_indexes, empty = {}, []
    for client in clients:
        names, classes = excluded(client), survey.schema.positions(settings.exclude_classes)
        data = read(client, Omitted(rows=names.rows, key=names.key, classes=classes))
        read_through(data.train.x, data.held_out.x)
        row_indexes[client] = data.row_index
        if not data.train and not data.row_index.forgotten.any():
            empty.append(client)
    return replace(survey, empty=empty, row_indexes=row_indexes)
