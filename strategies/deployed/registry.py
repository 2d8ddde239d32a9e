"""Every site's session, kept in step with the keys in the deployment's configuration."""

import base64
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.app import Message, RecordDict

from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Body, ClientTask
from fedunlearn.deployment import keys
from fedunlearn.deployment.folder import Deployment
from fedunlearn.errors import Refused
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished.link import Link
from fedunlearn.flower.unpublished.sessions import PendingTask, SiteSession
from fedunlearn.system.console import logger

POLL_SECONDS, REREAD_SECONDS = 0.01, 0.5
SPARE_BYTES = 64 * 2**20
"""A reply may hold this, and four times the bytes of its instruction and of the model."""
TRIES = 2
"""A site that restarts gets its instruction again, but not for ever: the work itself may be what ends it."""

Instructions = Mapping[str, tuple[ClientTask[Any], RecordDict]]
"""Each site's task, and the records that carry it."""


class SiteRegistry:
    def __init__(self, deployment: Deployment, link: Link) -> None:
        self._deployment, self._link = deployment, link
        self._nodes: dict[str, int] = {}
        self._by_header: dict[str, SiteSession] = {}
        self._reading = threading.Lock()
        self.sessions: dict[str, SiteSession] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.reread()

    def session_of(self, header: str) -> SiteSession | None:
        return self._by_header.get(header)

    def online(self) -> set[str]:
        return {client for client, session in self.sessions.items() if session.online}

    def reread(self) -> None:
        with self._reading:
            self.config, by_header = self._deployment.config(), {}
            for client, public in self.config.sites.items():
                pem = keys.as_pem(public)
                header = base64.b64encode(pem).decode()
                if header not in self._nodes:
                    self._nodes[header] = self._link.register(pem)
                known = self._by_header.get(header)
                same = known if known and known.client == client else None
                by_header[header] = same or SiteSession(client, self._nodes[header])
            for header in self._by_header.keys() - by_header.keys():
                self._by_header[header].disconnect()
            self._by_header, self.sessions = by_header, {session.client: session for session in by_header.values()}
            self.on_change()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Take up sites that are added, and keys that are replaced, for as long as the block lasts."""
        stop = threading.Event()

        def follow() -> None:
            seen = None
            while not stop.wait(REREAD_SECONDS):
                try:
                    if seen != (seen := self._deployment.config_stamp()):
                        self.reread()
                except (Refused, OSError) as error:
                    logger.error("The sites stay as they were: %s", error)

        threading.Thread(target=follow, name="sites", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def exchange(
        self,
        messages: Instructions,
        timeout: float,
        model_bytes: int = 0,
        wanted: Callable[[str], bool] = lambda client: True,
    ) -> dict[str, Body | Failure]:
        """Send each site its message. A site that stops being `wanted` is not waited for, and has no outcome."""
        deadline = time.monotonic() + timeout
        waiting = {client: self.sessions[client] for client in messages}
        tries = dict.fromkeys(messages, 0)
        outcomes: dict[str, Body | Failure] = {}
        while waiting:
            if unsent := [session for session in waiting.values() if session.pending is None]:
                self._post(unsent, messages, timeout, model_bytes)
            time.sleep(POLL_SECONDS)
            for client, session in list(waiting.items()):
                assert session.pending
                if not wanted(client):
                    self._withdraw(waiting.pop(client))
                elif session.must_resend and tries[client] + 1 < TRIES:
                    tries[client] += 1
                    self._withdraw(session)
                elif session.pending.answered:
                    outcomes[client] = self._collect(session.pending, messages[client][0])
                    self._withdraw(waiting.pop(client))
                elif reason := _failure_reason(session, session.pending, deadline, timeout):
                    outcomes[client] = Failure(reason)
                    self._withdraw(waiting.pop(client))
        return outcomes

    def _post(self, sessions: list[SiteSession], messages: Instructions, timeout: float, model_bytes: int) -> None:
        # They outlive our own deadline, so that we alone decide when a site is too late.
        pairs = ((session.node, *messages[session.client]) for session in sessions)
        copies = [Message(content, node, task.message_type, ttl=timeout + 60) for node, task, content in pairs]
        for session, copy, name in zip(sessions, copies, self._link.push_messages(copies), strict=True):
            limit = SPARE_BYTES + 4 * (_bytes(copy.content) + model_bytes)
            session.pending = PendingTask(name, limit, fault=None if name else "Flower refused its instruction")
            session.wake()

    def _collect(self, pending: PendingTask, task: ClientTask[Any]) -> Body | Failure:
        try:
            reply = self._link.reply_to(pending.id)
            too_large = reply.has_content() and _bytes(reply.content) > pending.limit
            return Failure(pending.excess) if too_large else wire.result(reply, task.reply)
        except Exception as error:  # a site can send any bytes
            return Failure(f"malformed reply ({type(error).__name__})")

    def _withdraw(self, session: SiteSession) -> None:
        pending, session.pending = session.pending, None
        assert pending
        for name in filter(None, (pending.id, pending.reply)):
            self._link.discard(name)


def _failure_reason(session: SiteSession, pending: PendingTask, deadline: float, timeout: float) -> str | None:
    if session.must_resend:
        return "it restarted twice at this work"
    if not session.online:
        return "it went offline"
    return pending.fault or (f"no reply within the timeout of {timeout:g} s" if time.monotonic() > deadline else None)


def _bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in {id(r): r for r in content.array_records.values()}.values())
