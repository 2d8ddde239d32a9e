"""Writes a tiny run of each strategy in the current format: python tests/stored/make.py

Run it once, when a format is new. The runs of a released format are never made again, nor changed.
"""

import shutil
import tempfile
from pathlib import Path
from typing import get_args

import fedunlearn
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.manifest import FORMAT

SETTINGS = {"rounds": 5, "data.clients": 5, "data.limit": 300, "model.name": "tests.models:tiny"}
PURGE = {"purge.students": 2, "purge.teacher-epochs": 2, "purge.student-epochs": 2, "purge.teacher-slices": 1}

if __name__ == "__main__":
    for strategy in get_args(Settings.model_fields["strategy"].annotation):
        with tempfile.TemporaryDirectory() as scratch:
            settings = SETTINGS | {"strategy": strategy} | (PURGE if strategy == "purge" else {})
            run = fedunlearn.train(out=scratch, settings=settings, home="/")
            run.forget("0", replay=None if strategy == "purge" else 1)
            if strategy == "fedavg":
                run.forget(label=7)
            archive = Path(__file__).with_name(f"format-{FORMAT}") / strategy
            shutil.make_archive(archive, "xztar", scratch)
