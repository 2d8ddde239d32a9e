"""Asking clients for work, and sorting what comes back into usable answers and reasons."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedunlearn import wire
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Target
from fedunlearn.messages import UNKNOWN_ROWS, Body, CheckRows, Omitted, Task
from fedunlearn.wire import B
from strategies.grid import node_id

LONGEST_REASON = 400


class NoClientAnswered(FedUnlearnError):
    """Work needed clients, and got nothing usable from any."""


@dataclass(frozen=True)
class Answers(Generic[B]):
    """Both in the order of client ids, whatever order the replies came in."""

    usable: dict[str, B]
    dropped: dict[str, str]


def instructions(folder: RunFolder, tasks: Mapping[str, Task]) -> list[Message]:
    """Clients that are given the same task share one copy of it."""
    brief = wire.text_record(folder.brief.model_dump_json())
    encoded = {key: wire.encode(task) for key, task in {id(task): task for task in tasks.values()}.items()}
    standing = folder.standing()
    classes = tuple(sorted(standing.omitted_classes))
    usual = wire.text_record(Omitted(classes=classes).model_dump_json())
    repeats = {task.repeats for task in tasks.values()}
    left_out = {number: standing.omitted_again(number) if number else standing.omitted_rows for number in repeats}
    messages = []
    for client, task in tasks.items():
        rows = left_out[task.repeats].get(client)
        omitted = wire.text_record(Omitted(rows=sorted(rows), classes=classes).model_dump_json()) if rows else usual
        content = RecordDict({**encoded[id(task)], "brief": brief, "omitted": omitted})
        messages.append(Message(content, node_id(client), task.message_type))
    return messages


def answers(
    folder: RunFolder,
    asked: Iterable[str],
    replies: Iterable[Message],
    kind: type[B],
    check: Callable[[B], None] = lambda body: None,
    again: bool = False,
) -> Answers[B]:
    """`check` raises ValueError on a body that is well formed but wrong. `again` is for a logged round's replies."""
    standing = folder.standing()
    by_node = {reply.metadata.src_node_id: reply for reply in replies}
    result: Answers[B] = Answers({}, {})
    # A client that asked to be forgotten while it worked is ignored, without a record.
    for client in sorted((standing.retained if again else standing.eligible).intersection(asked)):
        try:
            body = _body(by_node.pop(node_id(client), None), kind)
            check(body)
            result.usable[client] = body
        except ValueError as error:
            result.dropped[client] = str(error)[:LONGEST_REASON]
    return result


def ask(
    folder: RunFolder,
    grid: Grid,
    tasks: Mapping[str, Task],
    kind: type[B],
    check: Callable[[B], None] = lambda body: None,
    rounds: int = 1,
) -> Answers[B]:
    """`rounds` is how many rounds' worth of work, and so of time, each task is."""
    replies = grid.send_and_receive(instructions(folder, tasks), timeout=rounds * folder.settings.timeout)
    return answers(folder, tasks, replies, kind, check)


def require_rows(folder: RunFolder, grid: Grid, target: Target) -> None:
    """Have a client confirm that a request's record ids name its rows beyond doubt."""
    if failed := ask(folder, grid, dict.fromkeys(target.clients or (), CheckRows(ids=target.samples)), Body).dropped:
        reason = first_reason(failed)
        raise Refused(f"{reason}.") if UNKNOWN_ROWS in reason else NoClientAnswered(f"this needs {reason}.")


def first_reason(dropped: Mapping[str, str]) -> str:
    """
    >>> first_reason({"3": "no reply", "4": "no reply"})
    'client "3": no reply (and 1 more)'
    """
    client, reason = next(iter(dropped.items()))
    return f'client "{client}": {reason.rstrip(".")}' + (f" (and {len(dropped) - 1} more)" if len(dropped) > 1 else "")


def _body(reply: Message | None, kind: type[B]) -> B:
    if reply is None:
        raise ValueError("no reply")
    if reply.has_error():
        raise ValueError(reply.error.reason or f"error {reply.error.code}")
    return wire.decode(reply.content, kind)
