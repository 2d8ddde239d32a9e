"""Gathering clients' centroids on the server. A stored release is reused for as long as it fits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from fedunlearn.core import seeding
from fedunlearn.core.failures import Failure
from fedunlearn.core.features import FeatureSplit
from fedunlearn.core.limits import MAX_ROWS
from fedunlearn.methods.fedup.messages import Centroids, Released
from fedunlearn.methods.fedup.mixture import Pool
from fedunlearn.methods.fedup.release import Sums
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import Artefact, Staged, client_source, rows_source
from fedunlearn.strategies import calls
from fedunlearn.strategies.backend import Backend

AT_ONCE = 200
"""Releases held in memory together."""


@dataclass
class Gathered:
    releases: dict[str, Artefact] = field(default_factory=dict)
    staged: list[Staged] = field(default_factory=list)
    missing: dict[str, Failure] = field(default_factory=dict)
    asked: int = 0

    def pools(self, folder: RunFolder) -> tuple[Pool, Pool]:
        """Pool the releases into what is retained and what is suppressed."""
        retained, suppressed, exclusions = Pool(), Pool(), folder.exclusions()
        for client, artefact in sorted(self.releases.items()):
            release, multiplier = Sums(**folder.store.read(artefact)), artefact.notes["multiplier"]
            kept, *aside = release.halves() if artefact.notes["aside"] else [release]
            (retained if client in exclusions.eligible else suppressed).add(kept, multiplier)
            for part in aside:
                restored = client in exclusions.eligible and client not in exclusions.suppressed_rows
                (retained if restored else suppressed).add(part, multiplier)
        return retained, suppressed


def gather(folder: RunFolder, backend: Backend, split: FeatureSplit) -> Gathered:
    """Gather each eligible client's release for the latest model; and a suppressed client's, if it made one before."""
    log, exclusions, result = RoundLog(folder), folder.exclusions(), Gathered()
    number, aside = log.rounds, exclusions.suppressed_rows
    for stored in folder.store.all("centroids"):
        fits = stored.key not in aside or stored.notes["aside"] == _fingerprint(aside[stored.key])
        if stored.key in exclusions.retained and stored.notes["round"] == number and fits:
            result.releases[stored.key] = stored
    groups = len(folder.config.data.classes) * folder.settings.fedup.centroids
    wanted = sorted(exclusions.eligible.difference(result.releases))
    task = Centroids(weights=log.checkpoint(number).weights)
    for start in range(0, len(wanted), AT_ONCE):
        tasks = {
            client: task.model_copy(update={"aside": tuple(sorted(aside[client]))}) if client in aside else task
            for client in wanted[start : start + AT_ONCE]
        }
        answers = calls.ask(folder, backend, tasks, _check)
        result.asked += len(tasks)
        result.missing |= answers.failed
        for client, reply in answers.usable.items():
            shapes = Sums.shapes(groups * (2 if client in aside else 1), math.prod(split.shape))
            tensors, source = {name: getattr(reply, name) for name in shapes}, client_source(client)
            if any(part.shape != shapes[name] or part.dtype != torch.float32 for name, part in tensors.items()):
                result.missing[client] = Failure("its release is not of this model's shape")
                continue
            notes = {"round": number, "multiplier": reply.multiplier, "seeded": reply.seeded}
            notes["aside"] = _fingerprint(aside[client]) if client in aside else 0
            sources = [source, rows_source(client), f"checkpoint/{number}"]
            release = folder.store.stage("centroids", client, tensors, sources, notes)
            spend = folder.store.stage("spend", client, None, [source], {"epsilon": round(reply.spent, 4)})
            result.releases[client] = release.artefact
            result.staged += [release, spend]
    return result


def _check(reply: Released) -> None:
    """Refuse an absurd release, which would spoil the pool of all. Each row adds at most 1 to an entry."""
    parts = (reply.sums, reply.counts, reply.moment, reply.lengths)
    if any(part.is_floating_point() and (part.abs() > MAX_ROWS).any() for part in parts):
        raise ValueError("its release is larger than any rows could make it")


def _fingerprint(rows: Iterable[str]) -> int:
    return seeding.seed_for(*sorted(rows))
