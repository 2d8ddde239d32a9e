"""An erasure by any method, with the target's part in the schema taken out too, or else owned up to."""

from dataclasses import replace
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.data.schema import Schema
from fedunlearn.ledger import seal
from fedunlearn.ledger.request import Request
from strategies import qualifications, schemas
from strategies.base import RunStrategy
from strategies.unlearners.base import Candidate, Unlearner


def erase(method: Unlearner[Any], strategy: RunStrategy, grid: Grid, request: Request) -> Candidate:
    folder = strategy.folder
    old, agreement = folder.brief.data, schemas.agree_again(folder, grid, request.target, method.afresh)
    new, view, candidate = agreement.schema, folder, None
    if new and new != old and method.starts_over(folder, request):
        view = schemas.rebuilt(folder, new)
        new = view.brief.data
        if schemas.unnamed(old, new.classes) != new:  # more differs than names
            candidate = method.start_over(type(strategy)(view), grid, request)
    if candidate is None:
        view = folder.supposing(data=schemas.unnamed(old, new.classes)) if new else folder
        candidate = method.unlearn(strategy, grid, request)
        if left := _left_in(view.brief.data, new):
            candidate = replace(candidate, guarantee="approximate", qualifications=[*candidate.qualifications, *left])
    schema = [seal.stage_schema(folder.store, view.brief)] if view.brief.data != old else []
    return replace(candidate, staged=[*candidate.staged, *agreement.descriptions, *schema])


def _left_in(kept: Schema, clean: Schema | None) -> list[str]:
    if clean is None:
        return [qualifications.SCHEMA_UNKNOWN]
    inputs = kept.model_copy(update={"classes": clean.classes}) != clean
    return [qualifications.INPUTS_STAY] * inputs + [qualifications.OUTPUTS_STAY] * (kept.classes != clean.classes)
