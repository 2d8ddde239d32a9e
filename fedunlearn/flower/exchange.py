"""Sending on one of Flower's own grids."""

import time
from collections.abc import Sequence

from flwr.app import Message
from flwr.serverapp import Grid

POLL_SECONDS = 0.005, 0.1
"""Polling starts fast and slows down. Flower's `send_and_receive` sleeps up to 3 s at a time."""


def exchange(grid: Grid, messages: Sequence[Message], timeout: float) -> list[Message | None]:
    """Send messages, and return each one's reply, or `None` where none came in time.

    Replies are matched by the message that they answer, as one that reports a lost node does not come from it.
    """
    started = time.monotonic()
    for message in messages:  # or Flower would drop it after 12 hours, whatever the timeout
        message.metadata.ttl = max(message.metadata.ttl, timeout)
    ids = [next(iter(grid.push_messages([message])), None) for message in messages]
    replies: dict[str | None, Message] = {}
    while missing := [name for name in ids if name and name not in replies]:
        waited = time.monotonic() - started
        time.sleep(min(max(POLL_SECONDS[0], waited / 20), POLL_SECONDS[1]))
        replies |= {reply.metadata.reply_to_message_id: reply for reply in grid.pull_messages(missing)}
        if waited > timeout:  # only after a last look, as pushing or pulling may itself have used up the time
            break
    return [replies.get(name) for name in ids]
