"""One worker: it runs the ClientApp for each client in a pack, in turn."""

import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from clients import app
from clients.handlers import HANDLERS
from fedunlearn.errors import BadData, FedUnlearnError
from fedunlearn.messages import BAD_DATA, Experiment
from simulations import leaver
from simulations.engines.packs import Item, failure
from simulations.holdings import Holdings
from strategies.grid import allow_messages, node_id


@dataclass
class Shift:
    """A pack, as one thread works through it."""

    items: Sequence[Item]
    answers: list[Item] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)
    since: float = field(default_factory=time.monotonic)
    """When the item in hand was started."""
    abandoned: bool = False
    interruption: BaseException | None = None


class Worker:
    """Clients run on a thread of their own, so that one that hangs can be left behind."""

    def __init__(self, client_app: ClientApp | None = None) -> None:
        allow_messages()
        self.holdings = Holdings()
        self._app = client_app or app.build(self.holdings, HANDLERS | {Experiment: leaver.experiment})
        self.restart()

    def run(self, items: Sequence[Item]) -> list[Item]:
        answers: list[Item] = []
        while len(answers) < len(items):
            answers += self._await(Shift(items[len(answers) :]))
        return answers

    def restart(self) -> None:
        """With a new thread. A forked copy has none."""
        shifts: queue.SimpleQueue[Shift | None] = queue.SimpleQueue()
        self._shifts, self._shift = shifts, Shift([])
        self._shift.done.set()
        self._thread = threading.Thread(target=self._work, args=(shifts,), name="simulated clients", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Wait for an idle thread to end: one that is still freeing tensors when Python exits aborts the process."""
        self._shift.abandoned = True
        self._shifts.put(None)
        if self._shift.done.is_set():
            self._thread.join()

    def _await(self, shift: Shift) -> list[Item]:
        """The answers up to and including that of a client that hangs."""
        self._shift, timeout = shift, float(shift.items[0].header["timeout"])
        self._shifts.put(shift)
        while not shift.done.wait(shift.since + timeout - time.monotonic()):
            answers = shift.answers.copy()
            if time.monotonic() >= shift.since + timeout and len(answers) < len(shift.items):
                self.close()
                self.restart()
                return [*answers, failure(ErrorCode.UNKNOWN, f"no reply within the timeout of {timeout:g} s")]
        if shift.interruption:
            raise shift.interruption
        answers, shift.items, shift.answers = shift.answers, [], []
        return answers

    def _work(self, shifts: "queue.SimpleQueue[Shift | None]") -> None:
        for shift in iter(shifts.get, None):
            try:
                self._work_through(shift)
            except BaseException as interruption:  # it is meant for the whole program, not for this thread
                shift.interruption = interruption
            shift.done.set()

    def _work_through(self, shift: Shift) -> None:
        for item in shift.items:
            if shift.abandoned:
                return
            answer = self._answer(item)
            started, shift.since = shift.since, time.monotonic()
            answer.header["seconds"] = str(shift.since - started)
            shift.answers.append(answer)

    def _answer(self, item: Item) -> Item:
        client = item.header["client"]
        context = Context(0, node_id(client), {"client-id": client, "state": item.header["state"]}, RecordDict(), {})
        try:
            reply = self._app(Message(item.content, node_id(client), item.header["type"]), context)
            return failure(reply.error.code, str(reply.error.reason)) if reply.has_error() else Item({}, reply.content)
        except FedUnlearnError as error:
            return failure(BAD_DATA if isinstance(error, BadData) else ErrorCode.UNKNOWN, str(error))
        except (Exception, SystemExit) as error:  # users' code failed, which costs this client's reply alone
            return failure(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error).__name__}: {error}")
