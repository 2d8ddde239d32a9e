"""Asking clients for work, and sorting what comes back into usable answers and reasons."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedunlearn import wire
from fedunlearn.data.omitted import Omitted
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.conditions import Conditions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Target
from fedunlearn.messages import BAD_DATA, UNKNOWN_ROWS, Body, CheckRows, Task, Work
from fedunlearn.wire import B
from strategies.grid import node_id

logger = logging.getLogger("fedunlearn")

LONGEST_REASON = 400
UNQUOTED = {
    BAD_DATA: "its data cannot be used, as was logged at the time",
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: "its code raised an error, as was logged at the time",
}
"""What is kept of the failures whose own words may quote a client's rows."""


class NoClientAnswered(FedUnlearnError):
    """Work needed clients, and got nothing usable from any."""


class ClientsOffline(NoClientAnswered):
    """The same, where they are away and not at fault."""


@dataclass(frozen=True)
class Answers(Generic[B]):
    """All in the order of client ids, whatever order the replies came in."""

    usable: dict[str, B]
    dropped: dict[str, str]
    """Why, in words that quote nothing of a client's data, and so may be stored and signed."""
    said: dict[str, str]
    """The same in the clients' own words, which may. They are only ever shown."""


def instructions(folder: RunFolder, tasks: Mapping[str, Task]) -> list[Message]:
    """Clients that are given the same task share one copy of it."""
    brief, standing = wire.text_record(folder.brief.model_dump_json()), folder.standing()
    encoded = {key: wire.encode(task) for key, task in {id(task): task for task in tasks.values()}.items()}
    omitted: dict[str, Omitted] = {}
    for number in {task.repeats for task in tasks.values()}:
        omitted |= standing.omissions((client for client, task in tasks.items() if task.repeats == number), number)
    records = {
        key: wire.text_record(own.model_dump_json()) for key, own in {id(o): o for o in omitted.values()}.items()
    }
    return [
        Message(
            RecordDict({**encoded[id(task)], "brief": brief, "omitted": records[id(omitted[client])]}),
            node_id(client),
            task.message_type,
        )
        for client, task in tasks.items()
    ]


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
    result: Answers[B] = Answers({}, {}, {})
    # A client that asked to be forgotten while it worked is ignored, without a record.
    for client in sorted((standing.retained if again else standing.eligible).intersection(asked)):
        reply = by_node.pop(node_id(client), None)
        try:
            body = _body(reply, kind)
            check(body)
            result.usable[client] = body
        except ValueError as error:
            result.said[client] = said = str(error)[:LONGEST_REASON]
            result.dropped[client] = UNQUOTED.get(reply.error.code, said) if reply and reply.has_error() else said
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
    found = answers(folder, tasks, replies, kind, check, again=all(task.repeats for task in tasks.values()))
    explain(found)
    return found


def explain(found: Answers[B]) -> None:
    """Log what the reasons that are kept leave out."""
    if unsaid := {client: said for client, said in found.said.items() if said != found.dropped[client]}:
        logger.warning("There was no answer from %s.", first_reason(unsaid))


def online(grid: Grid, clients: Iterable[str]) -> set[str]:
    nodes = set(grid.get_node_ids())
    return {client for client in clients if node_id(client) in nodes}


def conditions(replies: Mapping[str, Work]) -> Conditions:
    return Conditions(
        machines=frozenset(reply.machine for reply in replies.values() if reply.machine),
        changed={client: reply.changed for client, reply in replies.items() if reply.changed},
    )


def require_rows(folder: RunFolder, grid: Grid, target: Target) -> None:
    """Have a client confirm that a request's record ids name its rows beyond doubt."""
    if failed := ask(folder, grid, dict.fromkeys(target.clients or (), CheckRows(ids=target.samples)), Body).dropped:
        if UNKNOWN_ROWS in (reason := first_reason(failed)):
            raise Refused(f"{reason}.")
        raise (NoClientAnswered if online(grid, failed) else ClientsOffline)(f"this needs {reason}.")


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
