"""What the server expects of each site. The backend sets it, and the gate enforces it."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from flwr.app import Array
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE as CHUNK_BYTES
from flwr.supercore.inflatable.inflatable_object import get_object_body, get_object_type_from_object_content

from fedunlearn.system.rate_limiter import RateLimiter

SILENCE_SECONDS = 60.0
"""A node that is working sends a heartbeat about every 20 s."""


@dataclass
class PendingTask:
    """One instruction, and the one reply that may come of it."""

    id: str
    limit: int
    """The most bytes that the reply may have."""
    handed_over: bool = False
    reply: str | None = None
    missing: set[str] | None = None
    """The reply's parts that are still to come, once it has been announced."""
    uploaded: int = 0
    assembled: int = 0
    """The most that its arrays can come to, as any number of them may repeat one chunk."""
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)
    lost: bool = False
    """Whether the site took it and then asked for other work, as it does after a restart."""
    fault: str | None = None

    @property
    def answered(self) -> bool:
        return self.missing == set()

    @property
    def excess(self) -> str:
        return f"its reply is larger than the {self.limit:,} bytes allowed"

    def afford(self, part: bytes) -> bool:
        """Count a part of the reply, and say whether it is still within the limit."""
        self.uploaded += len(part)
        if get_object_type_from_object_content(part) == Array.__name__:
            self.assembled += CHUNK_BYTES * len(json.loads(get_object_body(part, Array))["arraychunk_ids"])
        return max(self.uploaded, self.assembled) <= self.limit


@dataclass
class SiteSession:
    """The server's state for the site that has one key."""

    client: str
    node: int
    """The SuperLink's id for the key, which changes when the server restarts."""
    pending: PendingTask | None = None
    withheld: str | None = None
    """An instruction that the SuperLink gave out just before it became the pending task. It gives none out twice."""
    online_until: float = 0.0
    wake: Callable[[], object] = lambda: None
    """Ends the wait of a call for work that is being kept open. Any thread may call it."""
    connection_logs: RateLimiter = field(default_factory=lambda: RateLimiter(30, seconds=600))
    """A site can connect as often as it likes, and the log must not grow with that."""

    @property
    def online(self) -> bool:
        return time.monotonic() < self.online_until

    @property
    def must_resend(self) -> bool:
        return self.pending is not None and (self.pending.lost or self.pending.id == self.withheld)

    def heard(self) -> None:
        self.online_until = time.monotonic() + SILENCE_SECONDS

    def disconnect(self) -> None:
        self.online_until = 0.0
