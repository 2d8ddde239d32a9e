"""Recording the copies of a model that leave the run, so that they can be withdrawn."""

import sqlite3

from fedunlearn.core import state_dicts
from fedunlearn.serving.served import Served
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.versions import ModelCopy
from fedunlearn.system.console import logger


def record(folder: RunFolder, model: Served, copy: ModelCopy) -> None:
    try:
        folder.versions.add_copy(state_dicts.sha256(model.tensors), copy)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
        logger.warning("This copy is not in the run's history, since %s is read-only.", folder.path)
