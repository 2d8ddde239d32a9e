"""Every site's line, kept in step with the keys in the deployment's configuration."""

import base64
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flwr.app import Message, RecordDict

from fedunlearn.deployment import keys
from fedunlearn.deployment.folder import Deployment
from fedunlearn.errors import Refused
from strategies.deployed.errands import Errand, Line
from strategies.deployed.link import Link

logger = logging.getLogger("fedunlearn")

POLL_SECONDS, REREAD_SECONDS = 0.01, 0.5
SPARE_BYTES = 64 * 2**20
"""A reply may hold this, and four times the bytes of its instruction and of the model."""
TRIES = 2
"""A site that restarts gets its instruction again, but not for ever: the work itself may be what ends it."""

Outcome = RecordDict | str
"""A reply's content, or why there is none."""


class Switchboard:
    def __init__(self, deployment: Deployment, link: Link) -> None:
        self._deployment, self._link = deployment, link
        self._nodes: dict[str, int] = {}
        self._by_header: dict[str, Line] = {}
        self._reading = threading.Lock()
        self.lines: dict[str, Line] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.reread()

    def line_of(self, header: str) -> Line | None:
        return self._by_header.get(header)

    def online(self) -> set[str]:
        return {client for client, line in self.lines.items() if line.online}

    def reread(self) -> None:
        with self._reading:
            self.config, by_header = self._deployment.config(), {}
            for client, public in self.config.sites.items():
                pem = keys.as_pem(public)
                header = base64.b64encode(pem).decode()
                if header not in self._nodes:
                    self._nodes[header] = self._link.register(pem)
                known = self._by_header.get(header)
                by_header[header] = known if known and known.client == client else Line(client, self._nodes[header])
            for header in self._by_header.keys() - by_header.keys():
                self._by_header[header].hung_up()
            self._by_header, self.lines = by_header, {line.client: line for line in by_header.values()}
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
        messages: Mapping[str, Message],
        timeout: float,
        model_bytes: int = 0,
        wanted: Callable[[str], bool] = lambda client: True,
    ) -> dict[str, Outcome]:
        """Send each site its message. A site that stops being `wanted` is not waited for, and has no outcome."""
        deadline = time.monotonic() + timeout
        waiting = {client: self.lines[client] for client in messages}
        tries = dict.fromkeys(messages, 0)
        outcomes: dict[str, Outcome] = {}
        while waiting:
            if unsent := [line for line in waiting.values() if line.errand is None]:
                self._post(unsent, messages, timeout, model_bytes)
            time.sleep(POLL_SECONDS)
            for client, line in list(waiting.items()):
                assert line.errand
                if not wanted(client):
                    self._withdraw(waiting.pop(client))
                elif line.must_resend and tries[client] + 1 < TRIES:
                    tries[client] += 1
                    self._withdraw(line)
                elif (outcome := self._outcome(line, line.errand, deadline, timeout)) is not None:
                    outcomes[client] = outcome
                    self._withdraw(waiting.pop(client))
        return outcomes

    def _post(self, lines: list[Line], messages: Mapping[str, Message], timeout: float, model_bytes: int) -> None:
        originals = [messages[line.client] for line in lines]
        # They outlive our own deadline, so that we alone decide when a site is too late.
        copies = [
            Message(message.content, line.node, message.metadata.message_type, ttl=timeout + 60)
            for line, message in zip(lines, originals, strict=True)
        ]
        for line, copy, name in zip(lines, copies, self._link.push_messages(copies), strict=True):
            limit = SPARE_BYTES + 4 * (_bytes(copy.content) + model_bytes)
            line.errand = Errand(name, limit, fault=None if name else "Flower refused its instruction")
            line.wake()

    def _outcome(self, line: Line, errand: Errand, deadline: float, timeout: float) -> Outcome | None:
        if errand.answered:
            return self._collect(errand)
        if line.must_resend:
            return "it restarted twice at this work"
        if not line.online:
            return "it went offline"
        return errand.fault or (
            f"no reply within the timeout of {timeout:g} s" if time.monotonic() > deadline else None
        )

    def _collect(self, errand: Errand) -> Outcome:
        try:
            reply = self._link.reply_to(errand.id)
            if reply.has_error():
                return reply.error.reason or f"error {reply.error.code}"
            return reply.content if _bytes(reply.content) <= errand.limit else errand.excess
        except Exception as error:  # a site can send any bytes
            return f"malformed reply ({type(error).__name__})"

    def _withdraw(self, line: Line) -> None:
        errand, line.errand = line.errand, None
        assert errand
        for name in filter(None, (errand.id, errand.reply)):
            self._link.discard(name)


def _bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in {id(r): r for r in content.array_records.values()}.values())
