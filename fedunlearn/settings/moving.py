"""Finding a run's data and code again after its project has been moved or copied."""

import os
from pathlib import Path

from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment, parse, with_paths


def follow(experiment: Experiment, old: Path, new: Path) -> Experiment:
    """Update the paths of a run whose folder went from `old` to `new`. What lies beside it as before came along.

    That counts even where the original is still there, so that a copy of a project reads its own files.
    """

    def beside(path: Path) -> Path:
        return Path(os.path.normpath(new / os.path.relpath(path, old)))

    settings = parse(with_paths(experiment.settings, lambda _, path: beside(path) if beside(path).exists() else path))
    home = beside(experiment.home)
    with_data = settings != experiment.settings and home.is_dir() and not _has_code(experiment.home, settings)
    return Experiment(settings, home if with_data or _has_code(home, settings) else experiment.home)


def _has_code(home: Path, settings: Settings) -> bool:
    """Say whether `home` has any of the top-level modules that `module:function` names start from."""
    names = [name for name in (*settings.site_code, settings.data.source, settings.data.test or "") if ":" in name]
    modules = filter(str.isidentifier, (name.partition(":")[0].partition(".")[0] for name in names))
    return any((home / module).is_dir() or (home / f"{module}.py").is_file() for module in modules)
