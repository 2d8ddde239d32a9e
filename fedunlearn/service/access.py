"""The checks that a call must pass before its body is read: a token, a rate, and a size."""

from dataclasses import dataclass

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedunlearn.storage import tokens
from fedunlearn.storage.folder import RunFolder
from fedunlearn.system.rate_limiter import RateLimiter

OPEN = ("/healthz", "/openapi.json")
MAX_BYTES = 1024 * 1024
OPERATOR_RATE, CLIENT_RATE = 400, 30
"""Calls a second. Calls with no valid token share one client's allowance, and so cannot lock anyone out."""
BURST_SECONDS = 2


@dataclass(frozen=True)
class Caller:
    client: str | None = None
    """None for the operator."""

    @property
    def name(self) -> str:
        return "operator" if self.client is None else f"client:{self.client}"


class AccessControl:
    def __init__(self, app: ASGIApp, folder: RunFolder, operator_token: str) -> None:
        self._app, self._folder, self._operator_token = app, folder, operator_token
        self._limiters: dict[Caller | None, RateLimiter] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN:
            return await self._app(scope, receive, send)
        request = Request(scope)
        request.state.caller = caller = await self._identify(request.headers.get("authorization", ""))
        answer = self._app
        rate = OPERATOR_RATE if caller == Caller() else CLIENT_RATE
        if not self._limiters.setdefault(caller, RateLimiter(rate * BURST_SECONDS, BURST_SECONDS)).take():
            answer = JSONResponse({"detail": "too many calls. Try again in a second."}, 429, {"Retry-After": "1"})
        elif caller is None:
            answer = JSONResponse({"detail": "the token is missing or wrong."}, 401, {"WWW-Authenticate": "Bearer"})
        return await answer(scope, _limited(receive), send)

    async def _identify(self, header: str) -> Caller | None:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            return None
        if tokens.same(token.strip(), self._operator_token):
            return Caller()
        client = await run_in_threadpool(tokens.client_of, self._folder, token.strip())
        return None if client is None else Caller(client)


def _limited(receive: Receive) -> Receive:
    """Limit a body's size by counting what arrives, since a body need not declare its length."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_BYTES:
            raise HTTPException(413, f"the body is over {MAX_BYTES} bytes. Split the request.")
        return message

    return counting
