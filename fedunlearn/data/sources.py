"""Opening the kind of source that the settings name."""

from pathlib import Path
from weakref import WeakValueDictionary

from fedunlearn.core.schema import listing
from fedunlearn.data import files, folders, leaf, subjects
from fedunlearn.data.client_files import ClientFiles
from fedunlearn.data.source import Source
from fedunlearn.data.split import Pooled, RandomSplit
from fedunlearn.settings.data import is_function, is_path
from fedunlearn.settings.definition import Settings
from fedunlearn.system.console import logger

_in_use: WeakValueDictionary[object, RandomSplit] = WeakValueDictionary()
"""So that the checks before a request, and the clients who then work in the same process, read a data set once."""


def open_source(settings: Settings, home: Path | None = None) -> Source:
    """Open the settings' source. `home` is the experiment's folder, where `module:function` names are looked up."""
    if is_separate(settings):
        return ClientFiles(settings, home)
    settings = with_owners(settings)
    data = settings.data
    key = settings.model_dump_json(), home, files.stamp(data.source), files.stamp(data.test or data.source)
    if (source := _in_use.get(key)) is None:
        _in_use[key] = source = (Pooled if data.owner_column else RandomSplit)(settings, home)
    return source


def is_separate(settings: Settings) -> bool:
    """Say whether each client has data of its own."""
    source, levels = settings.data.source, subjects.folder_levels(settings.data)
    return is_function(source) or (
        is_path(source) and folders.is_federation(Path(source), levels) and not _is_leaf(source)
    )


def warn_of_unread_files(settings: Settings) -> None:
    """Name the files in a source's folder that are not read, so that no client's goes missing in silence."""
    if not is_path(source := settings.data.source) or not (folder := Path(source)).is_dir():
        return
    read = ClientFiles(settings).listing().values() if is_separate(settings) else folders.parts(folder)
    named = {Path(n).resolve() for n in (settings.data.test, settings.data.reference, settings.transfer_file[1]) if n}
    if unread := [str(p.relative_to(folder)) for p in folders.passed_over(folder, read) if p.resolve() not in named]:
        logger.warning("These files in %s are not read: %s. Data is %s.", folder, listing(unread), files.FORMATS)


def with_owners(settings: Settings) -> Settings:
    """Give the settings by which a source is split. LEAF's files say whose each row is, and need no random split."""
    data = settings.data
    if data.partition != "dirichlet" or not is_path(data.source) or not _is_leaf(data.source):
        return settings
    return settings.model_copy(update={"data": data.model_copy(update={"partition": leaf.OWNER})})


def _is_leaf(source: str | Path) -> bool:
    path = Path(source)
    return bool(parts := folders.parts(path)) and all(map(_is_leaf, parts)) if path.is_dir() else leaf.is_leaf(path)
