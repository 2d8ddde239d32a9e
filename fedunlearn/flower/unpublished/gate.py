"""The Fleet API as sites see it: each may fetch its own instruction, and send one reply of bounded size.

The SuperLink checks who signed a call, and nothing more. Left to it, a site could send instructions to other sites,
reply in their name, or upload without end. It would also sleep for 3 s whenever it found no work, and stay out for
a minute after a crash.
"""

import asyncio
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import httpx
import uvicorn
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.proto.fleet_pb2 import (
    DeactivateNodeRequest,
    PullMessagesResponse,
    PushMessagesRequest,
    PushMessagesResponse,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PushObjectRequest, PushObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.inflatable.inflatable_object import is_valid_sha256_hash, iterate_object_tree
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE as PROTOBUF
from google.protobuf import message as protobuf  # type: ignore[import-untyped]
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedunlearn.flower.unpublished.sessions import PendingTask, SiteSession
from fedunlearn.system.console import event, logger

LONG_POLL_SECONDS = 25.0
"""How long a call for work is kept open. A SuperNode waits 30 s for an answer."""


@dataclass(frozen=True)
class SiteCall:
    """One call from a site. Its key is only a claim until the SuperLink accepts something under that signature."""

    session: SiteSession
    request: Request
    link: httpx.AsyncClient

    async def forward(self, action: str | None = None, body: protobuf.Message | None = None) -> bytes:
        """Forward this call, or another in the caller's name. The SuperLink's refusal becomes ours."""
        headers = {name: value for name, value in self.request.headers.items() if name.startswith("flwr-")}
        answer = await self.link.post(
            action or self.request.path_params["action"],
            content=body.SerializeToString() if body else await self.request.body(),
            headers=headers | {"content-type": PROTOBUF, "accept": PROTOBUF},
        )
        if not answer.is_success:
            raise HTTPException(answer.status_code, answer.text)
        return answer.content

    async def authenticate(self) -> None:
        node = Node(node_id=self.session.node)
        beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        await self.forward("send-node-heartbeat", beat)
        self.session.heard()

    def pending(self, refusal: int = 403) -> PendingTask:
        """Return the task that the site has taken, or refuse the call.

        On 403 a SuperNode quietly drops its reply. It clears up a half-fetched instruction only on other codes.
        """
        if (pending := self.session.pending) is None or not pending.handed_over or pending.fault:
            raise HTTPException(refusal, "nothing is expected of this site.")
        return pending


async def knock(call: SiteCall) -> bytes:
    return b""


async def relay(call: SiteCall) -> bytes:
    answer = await call.forward()
    call.session.heard()
    return answer


async def activate(call: SiteCall) -> bytes:
    """Connect a site. A crashed node is still active at the SuperLink, so every node is deactivated there first."""
    await call.authenticate()
    await call.forward("deactivate-node", DeactivateNodeRequest(node_id=call.session.node))
    answer = await relay(call)
    client = call.session.client
    if call.session.connection_logs.take():
        logger.info('Site "%s" has connected.', client, extra=event("connected", client=client))
    return answer


async def deactivate(call: SiteCall) -> bytes:
    """Mark a site offline. The SuperLink is not told, as it would discard a complete reply not yet collected."""
    await call.authenticate()
    call.session.disconnect()
    return b""


async def pull_messages(call: SiteCall) -> bytes:
    session, posted, loop = call.session, asyncio.Event(), asyncio.get_running_loop()
    await call.request.body()
    await call.authenticate()
    if session.pending and session.pending.handed_over and not session.pending.answered:
        session.pending.lost = True
    session.wake = wake = partial(loop.call_soon_threadsafe, posted.set)
    if not session.pending or session.pending.handed_over:
        waits = asyncio.ensure_future(posted.wait()), asyncio.ensure_future(call.request.receive())
        ended, open_ = await asyncio.wait(waits, timeout=LONG_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for wait in open_:
            wait.cancel()
        if waits[1] in ended:  # all that can follow the body is the end of the connection
            if session.wake is wake:  # or else it has already called again
                session.disconnect()
            return b""
    # Instructions that were withdrawn come first, as empty answers.
    while (pending := session.pending) and not pending.handed_over:
        answer = await call.forward()
        for pulled in PullMessagesResponse.FromString(answer).messages_list:
            if pulled.metadata.message_id == pending.id:
                pending.handed_over = True
                return answer
            session.withheld = pulled.metadata.message_id
        await asyncio.sleep(0.05)
    return b""


async def pull_object(call: SiteCall) -> bytes:
    call.pending(410)
    return await relay(call)


async def confirm(call: SiteCall) -> bytes:
    if ConfirmMessageReceivedRequest.FromString(await call.request.body()).message_object_id != call.pending(410).id:
        raise HTTPException(410, "that instruction is not this site's.")
    return await relay(call)


async def push_messages(call: SiteCall) -> bytes:
    pending, pushed = call.pending(), PushMessagesRequest.FromString(await call.request.body())
    named = [(m.metadata.reply_to_message_id, m.metadata.message_id) for m in pushed.messages_list]
    roots = [tree.object_id for tree in pushed.message_object_trees]
    async with pending.busy:
        if pending.reply or len(roots) != 1 or named != [(pending.id, roots[0])]:
            raise HTTPException(403, "a site sends one reply, to its own instruction.")
        parts = list(iterate_object_tree(pushed.message_object_trees[0]))
        # The SuperLink fails on a bad id only after it has registered the parts before it, and never frees those.
        if not all(is_valid_sha256_hash(part.object_id) for part in parts):
            raise HTTPException(400, "a part's id is not a SHA-256.")
        # A part that is spelled out once and then only named could double the tree at each level.
        if len({part.object_id for part in parts}) != len({part.SerializeToString() for part in parts}):
            raise HTTPException(400, "the reply describes one part in two ways.")
        answer = await relay(call)
        # A reply that the SuperLink dropped has no parts to send, and is not complete.
        pending.reply, pending.missing = roots[0], set(PushMessagesResponse.FromString(answer).objects_to_push) or None
        if pending.missing is None:
            pending.fault = "Flower refused its reply; check that site's clock"
    return answer


async def push_object(call: SiteCall) -> bytes:
    pending = call.pending()
    await call.authenticate()  # before megabytes are read, or anything is counted against the site
    async with pending.busy:
        part = PushObjectRequest.FromString(await call.request.body())
        if not pending.missing or part.object_id not in pending.missing:
            raise HTTPException(403, "that is no missing part of this site's reply.")
        if not pending.afford(part.object_content):
            pending.fault = pending.excess
            raise HTTPException(413, pending.fault)
        answer = await call.forward()
        if PushObjectResponse.FromString(answer).stored:
            pending.missing.remove(part.object_id)
        else:  # a SuperNode does not try again, so the rest will never come
            pending.fault = "Flower refused a part of its reply, as malformed or too slow in coming"
    return answer


ACTIONS: dict[str, Callable[[SiteCall], Awaitable[bytes]]] = {
    "knock": knock,
    "activate-node": activate,
    "deactivate-node": deactivate,
    "send-node-heartbeat": relay,
    "get-run": relay,
    "get-fab": relay,
    "pull-messages": pull_messages,
    "pull-object": pull_object,
    "confirm-message-received": confirm,
    "push-messages": push_messages,
    "push-object": push_object,
}


def build(session_of: Callable[[str], SiteSession | None], link: httpx.AsyncClient) -> Starlette:
    """Make the gate's web app. `session_of` takes a public key as Flower's header spells it."""

    async def answer(request: Request) -> Response:
        action = ACTIONS.get(request.path_params["action"])
        session = session_of(request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        if action is None:
            raise HTTPException(403, "sites may not call this.")
        if session is None:
            raise HTTPException(401, "this key is no site's.")
        try:
            return Response(await action(SiteCall(session, request, link)), media_type=PROTOBUF)
        except protobuf.DecodeError, ClientDisconnect, ValueError, LookupError, TypeError, RecursionError:
            raise HTTPException(400, "malformed call.") from None
        except httpx.TransportError:
            raise HTTPException(502, "the SuperLink is away.") from None

    return Starlette(routes=[Route("/v1/fleet/{action}", answer, methods=["POST"])])


@contextmanager
def serving(
    session_of: Callable[[str], SiteSession | None], port: int, superlink: str, trust: ssl.SSLContext
) -> Iterator[None]:
    """Serve the gate on loopback, where nginx finds it."""
    limits = httpx.Limits(keepalive_expiry=2)  # well before the SuperLink closes an idle connection
    link = httpx.AsyncClient(base_url=f"https://{superlink}/v1/fleet/", verify=trust, limits=limits, timeout=30)
    app = build(session_of, link)
    config = uvicorn.Config(app, port=port, log_config=None, access_log=False, ws="none", lifespan="off")
    server = uvicorn.Server(config)
    threading.Thread(target=server.run, args=([config.bind_socket()],), name="gate", daemon=True).start()
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
