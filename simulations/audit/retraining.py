"""Training a run again from the start, with or without what was forgotten. Nothing of it stays on disk."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedunlearn.data import row_record
from fedunlearn.serving.served import served
from fedunlearn.settings.loading import parse
from fedunlearn.simulations.backends.table import Engine, find
from fedunlearn.storage.folder import SITES, RunFolder
from fedunlearn.storage.key_files import ROW_KEY
from fedunlearn.storage.request import Target
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.loop import Loop
from fedunlearn.system import compute

Watch = Callable[[RunFolder], None]
"""Sees a run at its start and after each step."""


class Repeating(Averaging):
    """Trains as `original` did: each client, and each of its rows, joins in the round in which it joined there."""

    repeats_a_run = True

    def __init__(self, folder: RunFolder, original: RunFolder) -> None:
        super().__init__(folder)
        with original.database.transaction(write=False):
            log, self._retained = RoundLog(original), original.exclusions().retained
            self._picked = {t: own.absent.union(log.cohort(t)) for t, own in enumerate(log.conditions()) if t}

    def pick(self, number: int) -> Collection[str]:
        """The log no longer says when forgotten clients were picked, so they are drawn again."""
        drawn = set(super().pick(number))
        return self._picked[number].union(drawn - self._retained) if number in self._picked else drawn


@dataclass(frozen=True)
class Retrainer:
    folder: RunFolder
    engine: str | Engine = "local"
    rounds: int | None = None
    """Where the run has not yet done all of its own."""

    def train(
        self, without: Sequence[Target], watch: Watch | None = None, order_seed: int = 0, init_seed: int = 0
    ) -> nn.Module:
        """Train a model without these targets. The two seeds are added to the run's own."""
        settings = self.folder.settings
        changes = {"order-seed": settings.order_seed + order_seed, "init-seed": settings.init_seed + init_seed}
        with tempfile.TemporaryDirectory() as scratch:
            folder = self.create(Path(scratch, "run"), without, changes | {"log.precision": "none"})
            self.run(folder, watch)
            return served(folder).module()

    def run(self, folder: RunFolder, watch: Watch | None = None) -> None:
        with folder.locked(), find(self.engine)(folder) as backend, compute.reproducible(folder.settings):
            strategy = Repeating(folder, self.folder) if folder.settings.averages else None
            loop = Loop(folder, backend, strategy, after_step=partial(watch, folder) if watch else None)
            if watch:
                watch(folder)
            loop.advance_to_end()

    def create(self, path: Path, without: Sequence[Target], changes: dict[str, Any]) -> RunFolder:
        """Make a run with the same roster and schema, even where a forgotten client's file has since been deleted."""
        manifest, values = self.folder.manifest, self.folder.settings.dotted()
        values["exclude"] = [*values["exclude"], *(client for t in without for client in t.whole_clients)]
        values["exclude-classes"] = [*values["exclude-classes"], *(t.label for t in without if t.label)]
        values |= {"serve": None, "rounds": self.rounds or values["rounds"]}
        values["data.unmatched-rows"] = "accept"  # it is only measured, and goes on without rows that are gone
        rows = dict(manifest.excluded_rows)
        for target in (t for t in without if t.samples):
            for client in target.clients or ():
                rows[client] = (*rows.get(client, ()), *(target.samples or ()))
        config = manifest.config.model_copy(update={"run": secrets.token_hex(8), "settings": parse(values | changes)})
        transfer = (*manifest.excluded_transfer_rows, *(row for t in without for row in t.transfer_rows or ()))
        changed = {"config": config, "excluded_rows": rows, "excluded_transfer_rows": transfer}
        changed["excluded_subjects"] = (*manifest.excluded_subjects, *(s for t in without for s in t.subjects or ()))
        folder = RunFolder.create(path, manifest.model_copy(update=changed), id_key=self.folder.id_key())
        for record in self.folder.path.glob(f"{SITES}/*/{row_record.FILE}"):  # so that row numbers mean the same rows
            (site := folder.path / SITES / record.parent.name).mkdir(parents=True)
            shutil.copy(record, site)
        if (key := self.folder.path / ROW_KEY.name).exists():
            shutil.copy(key, folder.path)
        return folder
