"""The service's HTTP routes. They only read the ledger and queue requests; the loop does the work."""

from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response, Security
from fastapi import Request as Call
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from fedunlearn.errors import FedUnlearnError, Malformed, NotFound, Refused, first_problem
from fedunlearn.service.access import AccessControl, Caller
from fedunlearn.service.federation import RelatedAction
from fedunlearn.service.metrics import RunMetrics
from fedunlearn.serving import copies
from fedunlearn.serving.certificate.page import certificate
from fedunlearn.serving.output import safetensors_bytes
from fedunlearn.serving.served import current
from fedunlearn.storage import history, naming, status
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.history import ModelHistory, Whereabouts
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.versions import ModelCopy


class RequestQueue(Protocol):
    """Decides what is accepted, which depends on the methods, and so lies outside the core."""

    @property
    def folder(self) -> RunFolder: ...

    def submit(self, wanted: ForgetRequest, asked_by: str) -> Request: ...

    def locate(self, wanted: Target) -> Whereabouts: ...

    def submit_related(self, action: RelatedAction, request_id: str, asked_by: str) -> Request: ...


class Problem(BaseModel):
    detail: str


PROBLEMS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    403: "The token does not give this right.",
    404: "No such client, class, row or request.",
    409: "It cannot be done on this run.",
    413: "The body is too large.",
    422: "The call is malformed.",
    429: "Too many calls.",
}


def _problems(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": PROBLEMS[code]} for code in codes}


async def _caller(call: Call) -> Caller:
    caller: Caller = call.state.caller
    return caller


async def _queue(call: Call) -> RequestQueue:
    queue: RequestQueue = call.app.state.queue
    return queue


Who = Annotated[Caller, Depends(_caller)]
Queue = Annotated[RequestQueue, Depends(_queue)]


async def _operator_only(caller: Who) -> None:
    if caller.client is not None:
        raise HTTPException(403, "this needs the operator's token.")


def _may_see(caller: Caller, target: Target) -> bool:
    return caller.client is None or target.clients == (caller.client,)


def _require_own(caller: Caller, target: Target) -> None:
    if not _may_see(caller, target):
        raise HTTPException(403, f'this token may ask only for client "{caller.client}".')


_bearer = Security(HTTPBearer(auto_error=False))  # for the description: `AccessControl` has already checked it
anyone = APIRouter(dependencies=[_bearer], responses=_problems(401, 403, 429))
operator = APIRouter(dependencies=[_bearer, Depends(_operator_only)], responses=_problems(401, 403, 429))


@anyone.post(
    "/v1/requests",
    status_code=202,
    responses=_problems(400, 404, 409, 413, 422) | {200: {"model": Request, "description": "A dry run."}},
)
def ask_to_forget(wanted: ForgetRequest, caller: Who, queue: Queue, response: Response) -> Request:
    """Queue a request. It is on disk, and its target is barred, before the answer is sent."""
    _require_own(caller, wanted)
    if caller.client is not None and (wanted.options or wanted.hold):
        raise HTTPException(403, "these options shape everyone's model, and need the operator's token.")
    request = queue.submit(wanted, caller.name)
    if wanted.dry_run:
        response.status_code = 200
    else:
        response.headers["Location"] = f"/v1/requests/{request.id}"
    return request


@anyone.get("/v1/requests")
def list_requests(caller: Who, queue: Queue) -> list[Request]:
    """Requests and receipts, oldest first. A client sees its own."""
    return [request for request in queue.folder.requests.all() if _may_see(caller, request.target)]


@anyone.get("/v1/requests/{request_id}", responses=_problems(404, 422))
def get_request(request_id: str, caller: Who, queue: Queue) -> Request:
    """One request. Once it is `done` or `failed`, this is its signed receipt."""
    request = queue.folder.requests.get(request_id)
    if not _may_see(caller, request.target):
        raise HTTPException(403, f'this token may ask only about client "{caller.client}".')
    return request


@operator.post("/v1/requests/{request_id}/restore", status_code=202, responses=_problems(404, 409, 422))
def restore(request_id: str, caller: Who, queue: Queue) -> Request:
    """Lift a suppression, or undo an erasure that is on hold."""
    return queue.submit_related("restore", request_id, caller.name)


@operator.post("/v1/requests/{request_id}/commit", status_code=202, responses=_problems(404, 409, 422))
def commit(request_id: str, caller: Who, queue: Queue) -> Request:
    """End an erasure's hold, and delete the old state."""
    return queue.submit_related("commit", request_id, caller.name)


@operator.get(
    "/v1/requests/{request_id}/certificate",
    response_class=Response,
    responses=_problems(404, 409, 422) | {200: {"content": {"text/html": {}}}},
)
def get_certificate(request_id: str, queue: Queue) -> Response:
    """The signed, printable page for a finished request."""
    return HTMLResponse(certificate(queue.folder, request_id))


@operator.post("/v1/locate", responses=_problems(400, 404, 409, 413, 422))
def locate(target: Target, queue: Queue) -> Whereabouts:
    """Which clients have a target, and which models learnt from it. It is a POST so that no id stands in a URL."""
    return queue.locate(target)


@anyone.post("/v1/hashes", responses=_problems(400, 404, 409, 413, 422))
def get_hashes(target: Target, caller: Who, queue: Queue) -> dict[str, str]:
    """The keyed hash under which receipts have each of a target's ids."""
    _require_own(caller, target)
    return naming.stored_names(queue.folder, target)


@operator.get("/v1/history")
def get_history(queue: Queue) -> ModelHistory:
    """Every model that has been served, its exports and downloads, and whether it must be withdrawn."""
    return history.read(queue.folder)


@operator.get("/v1/status")
def get_status(queue: Queue) -> status.Status:
    return status.read(queue.folder)


@operator.get(
    "/v1/model",
    response_class=Response,
    responses=_problems(409) | {200: {"content": {"application/octet-stream": {}}}},
)
def get_model(call: Call, caller: Who, queue: Queue) -> Response:
    """The served weights, as safetensors. The download goes into the history."""
    weights = safetensors_bytes(model := current(queue.folder), queue.folder.config.data)
    address = call.client.host if call.client else ""
    copies.record(queue.folder, model, ModelCopy(kind="download", by=caller.name, place=address))
    return Response(weights, media_type="application/octet-stream")


@operator.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(queue: Queue) -> Response:
    return Response(generate_latest(RunMetrics(status.read(queue.folder))), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def healthz() -> dict[str, str]:
    return {"status": "ok"}


def build(queue: RequestQueue, operator_token: str) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="FedUnlearn", version="1", docs_url=None, redoc_url=None)
    app.state.queue = queue
    app.get("/healthz")(healthz)
    app.include_router(anyone)
    app.include_router(operator)
    app.add_middleware(AccessControl, folder=queue.folder, operator_token=operator_token)
    app.add_exception_handler(FedUnlearnError, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    return app


async def _explain(call: Call, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": f"{first_problem(error.errors())}."}, 422)
    codes = {NotFound: 404, Malformed: 422, Refused: 409, Exception: 500}
    code = next(code for kind, code in codes.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, code)
