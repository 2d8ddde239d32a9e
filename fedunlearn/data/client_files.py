"""A source in which each client has a file or folder of its own, or a Dataset from the user's function."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from fedunlearn.core.lazy import read_through
from fedunlearn.core.omitted import NOTHING, Omitted
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.data import agreement, encoding, files, folders, labels, overview
from fedunlearn.data.client_data import FileData
from fedunlearn.data.functions import Function
from fedunlearn.data.source import (
    Excluded,
    State,
    Survey,
    describe_at_start,
    nothing_excluded,
    reference_schema,
    test_file,
    with_row_indexes,
)
from fedunlearn.errors import Refused
from fedunlearn.settings.data import is_function
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Contents, Table
from fedunlearn.storage.folder import is_run


def read_client_data(path: Path, settings: Settings, schema: Schema, state: Path | None, omitted: Omitted) -> FileData:
    """Read a client's own file or folder."""
    stamp = files.stamp(path)
    return FileData.of(files.read(path, settings.data), settings, schema, state, omitted, stamp)


class ClientFiles:
    def __init__(self, settings: Settings, home: Path | None = None) -> None:
        self._settings, self._home = settings, home
        self._paths: dict[str, Path] = {}

    def survey(self, excluded: Excluded = nothing_excluded) -> Survey:
        settings, data = self._settings, self._settings.data
        clients = list(map(str, range(data.clients)) if is_function(data.source) else self.listing())
        if not clients:
            raise Refused(f"{data.source} holds no data: {files.FORMATS}.")
        stamps = {client: self.stamp(client) for client in clients}
        parties = {client: self._read(client) for client in clients}
        kept = {client: own for client, own in parties.items() if client not in settings.exclude} or parties
        filled = [own.rows for own in kept.values() if own.rows]
        test = labels.without_final_dots(self._test, (v for rows in filled for v in labels.distinct(rows)[0]))
        encoding.refuse_doubts([*filled, *(own.test for own in kept.values()), test], settings)
        schema, test_classes = reference_schema(settings), encoding.classes_of([test], settings)
        descriptions, all_classes = {}, schema.classes if schema else ()
        if schema is None:
            descriptions = {c: describe_at_start(own, settings, excluded(c)) for c, own in kept.items()}
            tables = [table for own in parties.values() for table in (own.rows, own.test)]
            all_classes = labels.class_list([*encoding.classes_of(tables, settings), *test_classes])
            origins = ((kept[client].rows.origin, described) for client, described in descriptions.items())
            schema = encoding.agree(origins, settings, test_classes, all_classes)
        if test_rows := self.test(schema):
            read_through(test_rows.x)

        def read(client: str, omitted: Omitted) -> FileData:
            return FileData.of(kept[client], settings, schema, None, omitted, stamps[client])

        columns = agreement.vote([own for own in descriptions.values() if not own.empty]) or schema.columns
        uses = overview.uses(filled[0], columns, settings) if filled else []
        survey = Survey(schema, clients, [], all_classes, test_classes, descriptions, uses=uses)
        return with_row_indexes(survey, settings, kept, excluded, read)

    def client_data(
        self, client: str, schema: Schema, state: Path | None = None, omitted: Omitted = NOTHING
    ) -> FileData:
        stamp = self.stamp(client)
        return FileData.of(self._read(client, schema), self._settings, schema, state, omitted, stamp)

    def owners(self, schema: Schema) -> Iterable[str]:
        return () if is_function(self._settings.data.source) else self.listing()

    def stamp(self, client: str) -> str:
        return files.stamp(path) if (path := self._path(client)) else ""

    def describe_whole(self, schema: Schema, omitted: Mapping[str, Omitted], state: State) -> None:
        return None

    def test(self, schema: Schema) -> Rows | None:
        test = labels.without_final_dots(self._test, schema.classes)
        return encoding.encode(test, schema) if test else None

    def transfer(self, schema: Schema) -> None:
        return None  # rows are never drawn from a client's file

    def _read(self, client: str, schema: Schema | None = None) -> Contents:
        """Read a client's data for the run that has `schema`, or for a new one."""
        data = self._settings.data
        if is_function(data.source):
            function = Function(data.source, self._home, self._settings, client)
            if schema is None:
                return function.read_repeatably()
            return function.read() if schema.encoder_version > 2 else function.read_as_version_2()
        if not (path := self._path(client)):
            raise Refused(f'{data.source} has no file for client "{client}".')
        return files.read(path, data)

    def _path(self, client: str) -> Path | None:
        """Find a client's file or folder, if it has one. Files come and go while a run is served."""
        if is_function(self._settings.data.source):
            return None
        known = self._paths.get(client)
        return known if known and known.exists() else self.listing().get(client)

    def listing(self) -> dict[str, Path]:
        """List each client's file or folder as they are now."""
        settings, folder = self._settings, Path(self._settings.data.source)
        servers = {
            Path(n).resolve() for n in (settings.data.test, settings.data.reference, settings.transfer_file[1]) if n
        }
        paths = folders.clients(folder).items() if folder.is_dir() else ()
        self._paths = {name: path for name, path in paths if path.resolve() not in servers and not _holds_runs(path)}
        return self._paths

    @cached_property
    def _test(self) -> Table | None:
        return test_file(self._settings, self._home)


def _holds_runs(path: Path) -> bool:
    """Say whether a path is a run folder, or the folder of some. Their own `.npz` files are no client's data."""
    return path.is_dir() and any(map(is_run, (path, *path.iterdir())))
