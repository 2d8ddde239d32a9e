"""Refusing a purge run that could not be trained, before its folder is made."""

import numpy as np

from fedunlearn.core import seeding
from fedunlearn.core.omitted import RowNames
from fedunlearn.data.row_index import unknown_rows
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.methods.purge.plan import TeachingPlan
from fedunlearn.models.building import build
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.manifest import Manifest
from fedunlearn.strategies.purge.transfer_rows import read_transfer_rows
from fedunlearn.system.console import logger


def check_teachers(manifest: Manifest) -> None:
    config = manifest.config
    models = config.settings.purge.teacher_architectures()
    for client in models.keys() - {"", *manifest.clients}:
        raise NotFound(f'purge.teacher-models names "{client}", which is no client.{suggest(client, manifest.clients)}')
    for name in set(models.values()) - {config.settings.model.name}:
        if not (manifest.deployed and ":" in name):  # a site's own code may be at that site alone
            build(name, config.data, config.home, config.settings.seed)
    if (students := config.settings.purge.students) > (teachers := len(manifest.clients)):
        logger.warning("purge.students is %d, but a student needs a teacher, so there are %d.", students, teachers)


def check_transfer(manifest: Manifest) -> None:
    settings, (_, keys, _) = manifest.config.settings, read_transfer_rows(manifest.config)
    plan = TeachingPlan(manifest.clients, settings.purge, settings.seed)
    excluded = RowNames(rows=manifest.excluded_transfer_rows)
    if problem := unknown_rows(excluded.rows, excluded.unknown(keys)):
        raise NotFound(f"exclude-transfer-rows names rows of the transfer set, but {problem}")
    sizes = np.bincount(plan.shard_of(keys), minlength=len(plan.students))
    slices = sum(map(plan.slices, plan.students))
    more = "Add rows to purge.transfer" if plan.settings.transfer else "Raise purge.transfer-share"
    if len(keys) < slices or not sizes.all():
        raise Refused(
            f"too few transfer rows: {len(keys)} cannot fill {len(sizes)} students' shards and their {slices} slices. "
            f"{more}, or lower purge.students or purge.slices."
        )
    exclusions = Exclusions(manifest, ())
    kept = keys[~np.isin(keys, seeding.keys_for(exclusions.omitted_transfer_rows))]
    students = np.unique(plan.shard_of(kept)).tolist()
    if all(exclusions.eligible.isdisjoint(plan.teachers(student)) for student in students):
        raise Refused("the exclude settings leave no student with both a teacher and transfer rows.")
    if plan.settings.transfer == settings.data.source:
        logger.warning("purge.transfer is data.source. Forgetting a client leaves any transfer rows that copy its own.")
    if sizes.min() < len(manifest.config.data.classes):
        logger.warning("A student has %d transfer rows, fewer than there are classes. %s.", sizes.min(), more)
