"""Releasing private class centroids for FedUP."""

import secrets
from dataclasses import replace

import numpy as np

from fedunlearn.clients.budget import PrivacyBudget, is_private, is_real
from fedunlearn.clients.site import Site
from fedunlearn.core import seeding
from fedunlearn.core.features import find_split
from fedunlearn.core.rows import joined
from fedunlearn.data.encoding import example
from fedunlearn.methods.fedup.messages import Centroids, Released
from fedunlearn.methods.fedup.release import privatise, summarise
from fedunlearn.methods.noise import GaussianMechanism


def release(site: Site, task: Centroids) -> Released:
    asked, schema, rows = site.settings.fedup, site.config.data, site.kept(site.data.train)
    split = find_split(site.model(task.weights), example(schema), asked.split, "fedup.split")
    classes = len(schema.classes)
    if task.aside:  # whatever the server asks, a row is summed once: the noise is made for no more
        erased = site.data.named(site.names(set(site.omitted.rows).difference(task.aside)))
        own, named = site.data.train.without(erased, site.omitted.classes), site.data.named(site.names(task.aside))
        aside = own.take(np.isin(own.keys, named))
        rows, classes = joined([rows.without(named), replace(aside, y=aside.y + classes)]), 2 * classes
    exact = summarise(split.features(rows.x), rows.y, classes, asked.centroids)
    spend = PrivacyBudget.of(site, (asked.budget, asked.delta)).spend(asked.epsilon, asked.delta)
    secret = is_real(site) or is_private(site)  # the server knows the run's seed, and could subtract noise from it
    seeded = seeding.generator(site.settings.seed, "privacy", site.id, spend.number)
    noised = privatise(exact, GaussianMechanism(spend.multiplier, secrets.token_bytes if secret else seeded.bytes))
    return Released(**vars(noised), multiplier=spend.multiplier, spent=spend.total_epsilon, seeded=not secret)


HANDLERS = {Centroids: release}
