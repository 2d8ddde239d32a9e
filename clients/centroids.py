"""Releasing private class centroids for FedUP."""

import secrets
from dataclasses import replace

import numpy as np

from clients.budget import Budget
from clients.site import Site
from fedunlearn import draws
from fedunlearn.data.encoding import example
from fedunlearn.data.rows import joined
from fedunlearn.fedup.messages import Centroids, Released
from fedunlearn.fedup.release import privatise, summarise
from fedunlearn.fedup.split import find_split


def release(site: Site, task: Centroids) -> Released:
    asked, schema, rows = site.settings.fedup, site.brief.data, site.kept(site.holding.train)
    split = find_split(site.model(task.weights), example(schema), asked.split)
    classes = len(schema.classes)
    if task.aside:  # whatever the server asks, a row is summed once: the noise is made for no more
        own = site.holding.train.without((), site.omitted.classes)
        aside = own.take(np.isin(own.ids, task.aside))
        rows, classes = joined([rows.without(task.aside), replace(aside, y=aside.y + classes)]), 2 * classes
    exact = summarise(split.features(rows.x), rows.y, classes, asked.centroids)
    # A real site has limits of its own. The server knows the run's seed, and could subtract noise drawn from it.
    real = "privacy-budget" in site.node
    limits = [site.node[f"privacy-{name}"] for name in ("budget", "epsilon", "delta")] if real else None
    spend = Budget(site.folder, *map(float, limits or (asked.budget, asked.epsilon, asked.delta))).spend(
        asked.epsilon, asked.delta
    )
    entropy = (
        secrets.token_bytes if real else draws.generator(site.settings.seed, "privacy", site.id, spend.number).bytes
    )
    noised = privatise(exact, spend.multiplier, entropy)
    return Released(**vars(noised), multiplier=spend.multiplier, spent=spend.total_epsilon, seeded=not real)
