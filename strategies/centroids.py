"""Gathering clients' centroids on the server. A stored release is reused for as long as it fits."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from flwr.serverapp import Grid

from fedunlearn import draws
from fedunlearn.fedup.messages import Centroids, Released
from fedunlearn.fedup.release import Sums
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.ledger.store import Artefact, Staged, client_source, rows_source
from strategies import calls

AT_ONCE = 200
"""Releases held in memory together."""


@dataclass
class Gathered:
    releases: dict[str, Artefact] = field(default_factory=dict)
    staged: list[Staged] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    asked: int = 0

    def read(self, folder: RunFolder) -> Iterator[tuple[Sums, float]]:
        for _, artefact in sorted(self.releases.items()):
            yield Sums(**folder.store.read(artefact)), artefact.notes["multiplier"]


def gather(folder: RunFolder, grid: Grid, width: int) -> Gathered:
    """Each client's release for the latest model, made without the rows that it must now leave out."""
    log, standing, result = RoundLog(folder), folder.standing(), Gathered()
    number, clients = log.rounds, standing.eligible
    omitted = {
        client: sorted(draws.seed_for(row) for row in standing.omitted_rows.get(client, ())) for client in clients
    }
    for stored in folder.store.all("centroids"):
        fits = stored.notes["round"] == number and set(omitted.get(stored.key, ())) <= set(stored.notes["omitted"])
        if stored.key in clients and fits:
            result.releases[stored.key] = stored
    shapes = Sums.shapes(len(folder.brief.data.classes) * folder.settings.fedup.centroids, width)

    def check(reply: Released) -> None:
        for name, shape in shapes.items():
            if (part := getattr(reply, name)).shape != shape or part.dtype != torch.float32:
                raise ValueError(f"{name}: not float32 of shape {shape}")

    wanted, task = sorted(set(clients).difference(result.releases)), Centroids(weights=log.checkpoint(number).weights)
    for start in range(0, len(wanted), AT_ONCE):
        tasks = dict.fromkeys(wanted[start : start + AT_ONCE], task)
        answers = calls.ask(folder, grid, tasks, Released, check)
        result.asked += len(tasks)
        result.missing |= answers.dropped
        for client, reply in answers.usable.items():
            notes = {
                "round": number,
                "omitted": omitted[client],
                "multiplier": reply.multiplier,
                "seeded": reply.seeded,
            }
            tensors, source = {name: getattr(reply, name) for name in shapes}, client_source(client)
            release = folder.store.stage(
                "centroids", client, tensors, [source, rows_source(client), f"checkpoint/{number}"], notes
            )
            result.releases[client] = release.artefact
            result.staged += [
                release,
                folder.store.stage("spend", client, None, [source], {"epsilon": round(reply.spent, 4)}),
            ]
    return result
