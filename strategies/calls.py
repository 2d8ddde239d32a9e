"""Asking clients for work, and sorting what comes back into usable replies and failures."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

from fedunlearn.core.failures import UNQUOTED, Failure, first_reason
from fedunlearn.core.messages import Assignment, Body, ClientTask, Results, Work
from fedunlearn.core.omitted import Omitted
from fedunlearn.core.tensors import finite
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.update_writer import UpdateWriter
from fedunlearn.strategies.backend import Backend
from fedunlearn.system.console import logger


class NoClientAnswered(FedUnlearnError):
    """Work needed clients, and got nothing usable from any."""


class ClientsOffline(NoClientAnswered):
    """Work needed clients that are away, and are not at fault."""


class UnknownRows(Refused):
    """A request names rows that its client does not have, so it is void."""


class Withdrawn(Exception):
    """Some clients asked to be forgotten while they worked, and their work cannot be parted from the others'."""

    def __init__(self, clients: Set[str]) -> None:
        self.clients = clients


@dataclass(frozen=True)
class Answers[R: Body]:
    """Replies and failures, in the order of client ids, whatever order they came in."""

    usable: dict[str, R]
    failed: dict[str, Failure]

    def explained(self) -> Self:
        """Log the words that the stored reasons leave out."""
        if unsaid := {client: failure for client, failure in self.failed.items() if failure.cause in UNQUOTED}:
            logger.warning("There was no answer from %s.", first_reason(unsaid, quote=True))
        return self


@dataclass(frozen=True)
class Call[T]:
    """Tasks for clients, and what to make of their results. A backend or a Flower `Grid` carries them."""

    config: RunConfig
    assignments: Sequence[Assignment]
    finish: Callable[[Results], T]
    writer: UpdateWriter | None = None
    """Where workers may put the updates, if the tasks are to train."""

    def then[U](self, step: Callable[[T], U]) -> Call[U]:
        return Call(self.config, self.assignments, lambda results: step(self.finish(results)), self.writer)

    def on(self, backend: Backend) -> T:
        run = partial(backend.run_into, self.writer) if self.writer else backend.run
        try:
            return self.finish(run(self.config, self.assignments) if self.assignments else {})
        except Withdrawn as withdrawn:
            rest = [given for given in self.assignments if given.client not in withdrawn.clients]
        return replace(self, assignments=rest).on(backend)


def call[R: Body](
    folder: RunFolder, tasks: Mapping[str, ClientTask[R]], check: Callable[[R], None] = lambda reply: None
) -> Call[Answers[R]]:
    """Prepare these clients' tasks. `check` raises ValueError on a reply that is well formed but wrong."""
    exclusions, omitted, repeats = folder.exclusions(), dict[str, Omitted](), {task.repeats for task in tasks.values()}
    for number in repeats:
        omitted |= exclusions.omissions((client for client, task in tasks.items() if task.repeats == number), number)

    def sort(results: Results) -> Answers[R]:
        now, answers = folder.exclusions(), Answers[R]({}, {})
        # A client that asked to be forgotten while it worked is ignored, without a record.
        for client in sorted((now.retained if all(repeats) else now.eligible).intersection(tasks)):
            try:
                answers.usable[client] = _checked(results.get(client), check)
            except Failure as failure:
                answers.failed[client] = failure.with_traceback(None)
            except ValueError as error:
                answers.failed[client] = Failure(str(error))
        return answers

    return Call(folder.config, [Assignment(client, task, omitted[client]) for client, task in tasks.items()], sort)


def ask[R: Body](
    folder: RunFolder, backend: Backend, tasks: Mapping[str, ClientTask[R]], check: Callable[[R], None] = lambda r: None
) -> Answers[R]:
    return call(folder, tasks, check).on(backend).explained()


def conditions(replies: Mapping[str, Work]) -> Conditions:
    return Conditions(
        machines=frozenset(reply.machine for reply in replies.values() if reply.machine),
        changed={client: reply.changed for client, reply in replies.items() if reply.changed},
    )


def _checked[R: Body](result: Body | Failure | None, check: Callable[[R], None]) -> R:
    if not isinstance(result, Body):
        raise result or Failure("no reply")
    for name, tensor in result.tensors().items():
        if tensor.is_complex() or not finite(tensor):
            raise ValueError(f"{name}: not finite")
    check(reply := cast(R, result))
    return reply
