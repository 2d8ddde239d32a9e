"""Opening the kind of source that the settings name."""

from pathlib import Path
from weakref import WeakValueDictionary

from fedunlearn.data import files, folders
from fedunlearn.data.client_files import ClientFiles
from fedunlearn.data.source import Source
from fedunlearn.data.split import Pooled, RandomSplit
from fedunlearn.settings.data import is_function, is_path
from fedunlearn.settings.definition import Settings

_in_use: WeakValueDictionary[object, RandomSplit] = WeakValueDictionary()
"""So that the checks before a request, and the clients who then work in the same process, read a data set once."""


def open_source(settings: Settings, home: Path | None = None) -> Source:
    """Open the settings' source. `home` is the experiment's folder, where `module:function` names are looked up."""
    if is_separate(settings):
        return ClientFiles(settings, home)
    data = settings.data
    key = settings.model_dump_json(), home, files.stamp(data.source), files.stamp(data.test or data.source)
    if (source := _in_use.get(key)) is None:
        _in_use[key] = source = (Pooled if data.owner_column else RandomSplit)(settings, home)
    return source


def is_separate(settings: Settings) -> bool:
    """Say whether each client has data of its own."""
    source = settings.data.source
    return is_function(source) or (is_path(source) and folders.is_federation(Path(source)))
