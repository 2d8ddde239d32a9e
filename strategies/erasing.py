"""An erasure by any method, with the target's part in the schema taken out too, or else owned up to."""

from dataclasses import replace
from typing import Any

from fedunlearn.core.schema import Schema
from fedunlearn.storage import seal
from fedunlearn.storage.request import Request
from fedunlearn.strategies import qualifications, schemas
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RunStrategy
from fedunlearn.strategies.unlearners.base import Candidate, Unlearner


def erase(method: Unlearner[Any], strategy: RunStrategy, backend: Backend, request: Request) -> Candidate:
    folder = strategy.folder
    old, agreement = folder.config.data, schemas.agree_again(folder, backend, request, method.afresh)
    new, view, candidate = agreement.schema, folder, None
    if new and new != old and method.starts_over(folder, request):
        view = schemas.rebuilt(folder, new)
        new = view.config.data
        if schemas.unnamed(old, new.classes) != new:  # more differs than names
            candidate = method.start_over(strategy.viewing(view), backend, request)
    if candidate is None:
        view = folder.supposing(data=schemas.unnamed(old, new.classes)) if new else folder
        candidate = method.unlearn(strategy, backend, request)
        if left := _left_in(view.config.data, new):
            candidate = replace(candidate, guarantee="approximate", qualifications=[*candidate.qualifications, *left])
    schema = [seal.stage_schema(folder.store, view.config)] if view.config.data != old else []
    return replace(candidate, staged=[*candidate.staged, *agreement.descriptions, *schema])


def _left_in(kept: Schema, clean: Schema | None) -> list[str]:
    if clean is None:
        return [qualifications.SCHEMA_UNKNOWN]
    inputs = kept.model_copy(update={"classes": clean.classes}) != clean
    return [qualifications.INPUTS_STAY] * inputs + [qualifications.OUTPUTS_STAY] * (kept.classes != clean.classes)
