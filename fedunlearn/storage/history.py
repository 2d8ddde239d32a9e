"""Which of a run's models learnt from what has been forgotten, and so which copies must be withdrawn."""

from collections.abc import Sequence

from pydantic import BaseModel

from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Found, Holding, Request, Target
from fedunlearn.storage.versions import ModelVersion


class JudgedVersion(ModelVersion, frozen=True):
    served: bool
    made_by: list[str]
    """The requests whose result it is."""
    withdraw: bool
    withdraw_for: list[str]
    """The requests in force whose targets it learnt from."""


class ModelHistory(BaseModel, frozen=True):
    versions: list[JudgedVersion]
    complete: bool
    """False where the run is older than its history, so that early models and copies are not all listed."""


class Whereabouts(Found, frozen=True):
    """Who has a target's rows, and which models learnt from them."""

    target: Target
    unanswered: dict[str, str]
    """Why each client that did not say what it has did not."""
    first_round: int | None
    versions: list[JudgedVersion]
    requests: list[str]
    """The requests in force that name any of it."""
    complete: bool


def read(folder: RunFolder) -> ModelHistory:
    with folder.database.transaction(write=False):
        versions, exclusions = folder.versions.all(), folder.exclusions()
    spans = {r.id: (first_round(r), cleared_at(r, versions)) for r in exclusions.in_force if r.outcome != "covered"}
    results: dict[int | None, list[str]] = {}
    for request in (request for request in exclusions.requests if request.model_after != request.model_before):
        results.setdefault(_result(request, versions), []).append(request.id)

    def judged(version: ModelVersion) -> JudgedVersion:
        requests = [request for request, span in spans.items() if learnt(version, *span)]
        status = {"served": version is versions[-1], "made_by": results.get(version.number, [])}
        return JudgedVersion(**dict(version), **status, withdraw=bool(requests), withdraw_for=requests)

    return ModelHistory(versions=list(map(judged, versions)), complete=all(v.served_at for v in versions))


def whereabouts(
    folder: RunFolder, target: Target, found: Found, start: int | None, unanswered: dict[str, str]
) -> Whereabouts:
    """Add the models to what was found of a target, of which the round log as it now is has nothing before `start`."""
    history, exclusions = read(folder), folder.exclusions()
    related = [r for r in exclusions.in_force if target.less([r.target]) != target.items or not r.target.less([target])]
    starts = [start, *(first_round(r) for r in related if r.model_after and not r.target.less([target]))]
    erased = [r for r in related if r in exclusions.erasures and r.model_after]
    last = next((r for n, r in enumerate(erased, 1) if not target.less(e.target for e in erased[:n])), None)
    clients = {client: _until(own, last.round or 0) if last else own for client, own in found.clients.items()}
    first, end = min(filter(None, starts), default=None), cleared_at(last, history.versions) if last else None
    first = None if last and first and first > (last.round or 0) else first
    return Whereabouts(
        **dict(found) | {"clients": clients},
        target=target,
        unanswered=unanswered,
        first_round=first,
        versions=[version for version in history.versions if learnt(version, first, end)],
        requests=[request.id for request in related],
        complete=history.complete,
    )


def learnt(version: ModelVersion, start: int | None, end: int | None) -> bool:
    """Say whether a model has a target that came in round `start`, and that no version from `end` on has."""
    return start is not None and version.round >= start and (end is None or version.number < end)


def first_round(request: Request) -> int | None:
    """Give the first round that learnt from a request's target. Where that is not known, any may have."""
    if request.version:
        return request.first_round
    return request.found.first_round_trained if request.found else 1


def cleared_at(request: Request, versions: Sequence[ModelVersion]) -> int | None:
    """Give the first version without a request's target, if there is one yet."""
    return _result(request, versions) if request.guarantee != "none" else None


def _result(request: Request, versions: Sequence[ModelVersion]) -> int | None:
    same = (version.number for version in versions if version.model_sha256 == request.model_after)
    return request.version or next(same, None)


def _until(holding: Holding, last: int) -> Holding:
    """Cut a client's rounds off at an erasure, after which it had the rows but left them out."""
    if not holding.first_round or holding.first_round > last:
        return Holding(rows=holding.rows)
    return holding.model_copy(update={"last_round": min(holding.last_round or last, last)})
