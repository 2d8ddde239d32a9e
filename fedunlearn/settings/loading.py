"""Loading an experiment file and overrides as checked settings with absolute paths."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedunlearn.core.section import IS_PATH, MAY_CHANGE
from fedunlearn.core.task_names import DEFAULT_MODELS
from fedunlearn.errors import Refused, first_problem, suggest
from fedunlearn.settings.data import is_path
from fedunlearn.settings.definition import Settings, dotted, marked
from fedunlearn.settings.model import HUB, located
from fedunlearn.standalone import resources

PATHS, CHANGEABLE = list(marked(IS_PATH)), list(marked(MAY_CHANGE))


@dataclass(frozen=True)
class Experiment:
    """Settings, and the folder that their `module:function` names are imported from."""

    settings: Settings
    home: Path


def load(file: Path | None, overrides: Mapping[str, Any], stored: Experiment | None, home: Path | None) -> Experiment:
    """Load the file's settings, or else the stored ones, or else the defaults; then apply the overrides."""
    home = home or (stored.home if stored else Path.cwd())
    if file:
        values, home = _read(file), file.absolute().parent
    elif stored:
        values = stored.settings.dotted() | {"serve": None}  # staying up is asked for each time
    else:
        values = {}
    typed = dotted(dict(overrides))
    values |= {key: str(value) if isinstance(value, Path) else value for key, value in typed.items()}
    settings = parse(values)
    values = with_paths(settings, lambda key, path: _locate(path, home, typed=key in typed))
    return Experiment(parse(values | {"model.name": located(settings.model.name, home)}), home)


def parse(values: Mapping[str, Any]) -> Settings:
    """Check dotted keys, reading each value as its setting's own type.

    >>> parse({"local.lr": "0.1", "exclude": 3}).local.lr
    0.1
    """
    known = Settings().dotted()
    nested: dict[str, Any] = {}
    if model := DEFAULT_MODELS.get(str(values.get("task"))):
        values = {"model.name": model, **values}
    for key, value in values.items():
        if key not in known:
            misplaced = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
            hint = f' Did you mean "{misplaced[0]}"?' if misplaced else suggest(key, known)
            raise Refused(f'unknown setting "{key}".{hint}')
        if "\0" in "".join(map(str, value if isinstance(value, list | tuple) else [value])):
            raise Refused(f'setting "{key}" cannot hold a NUL character.')
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "value_error":
            raise Refused(f"settings under {first_problem([problem])}.") from None
        raise Refused(f'setting "{key}" cannot be {problem["input"]!r}: {problem["msg"]}.') from None


def with_paths(settings: Settings, change: Callable[[str, Path], Path | str]) -> dict[str, Any]:
    """Give the dotted settings, with `change(key, path)` in place of each path in them."""
    values = settings.dotted()
    values |= {key: str(change(key, Path(values[key]))) for key in PATHS if is_path(values[key])}
    if (weights := Path(settings.model.pretrained)).is_absolute():
        values["model.name"] = f"{HUB}{change('model.name', weights)}"
    files = [f"{client}:{change('exclude-samples', Path(name))}" for client, name in settings.sample_files]
    return values | {"exclude-samples": files}


def fixed(settings: Settings) -> dict[str, Any]:
    """Give the settings that a run cannot change. Its files may move."""
    return {key: value for key, value in with_paths(settings, lambda *_: "a path").items() if key not in CHANGEABLE}


def refuse_changes(stored: Settings, wanted: Settings, strictly: bool = False) -> None:
    """Refuse settings that differ from a run's own, as its history only makes sense under those."""
    old, new = stored.dotted(), wanted.dotted()
    before, after = (old, new) if strictly else (fixed(stored), fixed(wanted))
    keys = [key for key in before if before[key] != after[key]]
    if "auto" in (old["device"], new["device"]) and "device" in keys:  # it is chosen when a run is made
        keys.remove("device")
    if new["data.quotes"] == "auto" and "data.quotes" in keys:  # a run goes on reading its files as it began to
        keys.remove("data.quotes")
    if stored.task_name == wanted.task_name and "task" in keys:
        keys.remove("task")
    if keys:
        changed = ", ".join(f"{key} ({old[key]!r} to {new[key]!r})" for key in keys)
        allowed = "" if strictly else f" Only {', '.join(CHANGEABLE)} may change, and where its files are."
        raise Refused(f"this was started with other settings: {changed}. Use a new folder.{allowed}")


def _read(file: Path) -> dict[str, Any]:
    try:
        return dotted(tomllib.loads(resources.read_text(file, 16 * resources.MIB)))
    except OSError as error:
        raise Refused(f"cannot read the experiment file {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{file} is not valid TOML: {error}.") from None


def _locate(name: Path, home: Path, typed: bool) -> Path:
    """Resolve a path from the experiment's folder. One typed at the prompt may also start at the working folder."""
    try:
        path = name.expanduser()
        found = (home / path).exists()
        return (path if typed and not found else home / path).resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise Refused(f"{str(name)[:200]!r} cannot be a path: {getattr(error, 'strerror', error)}.") from None
