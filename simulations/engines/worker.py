"""One worker: it runs the ClientApp for each client in a pack, in turn."""

import queue
import threading
from concurrent.futures import Future

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from clients import app
from clients.handlers import HANDLERS
from fedunlearn.errors import FedUnlearnError
from fedunlearn.messages import Experiment
from simulations import leaver
from simulations.engines.packs import Item, pack, unpack
from simulations.holdings import Holdings
from strategies.grid import allow_messages, node_id

Job = tuple[Item, Future[Item]]


class Worker:
    """Clients run on a thread of their own, so that one that hangs can be left behind."""

    def __init__(self, client_app: ClientApp | None = None) -> None:
        allow_messages()
        self._app = client_app or app.build(Holdings(), HANDLERS | {Experiment: leaver.experiment})
        self._start_thread()

    def run(self, packed: RecordDict) -> RecordDict:
        return pack([self._await(item) for item in unpack(packed)])

    def close(self) -> None:
        """Wait for an idle thread to end: one that is still freeing tensors when Python exits aborts the process."""
        self._jobs.put(None)
        if not self._busy:
            self._thread.join()

    def _await(self, item: Item) -> Item:
        result: Future[Item] = Future()
        self._busy = True
        self._jobs.put((item, result))
        timeout = float(item.header["timeout"])
        try:
            answer = result.result(timeout)
        except TimeoutError:
            self.close()
            self._start_thread()
            answer = Item({"error": f"no reply within the timeout of {timeout:g} s"})
        self._busy = False
        return answer

    def _start_thread(self) -> None:
        jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

        def work() -> None:
            while job := jobs.get():
                job[1].set_result(self._answer(job[0]))

        self._jobs, self._busy = jobs, False
        self._thread = threading.Thread(target=work, name="simulated clients", daemon=True)
        self._thread.start()

    def _answer(self, item: Item) -> Item:
        client = item.header["client"]
        context = Context(0, node_id(client), {"client-id": client, "state": item.header["state"]}, RecordDict(), {})
        try:
            reply = self._app(Message(item.content, node_id(client), item.header["type"]), context)
            return Item({"error": str(reply.error.reason)}) if reply.has_error() else Item({}, reply.content)
        except FedUnlearnError as error:
            return Item({"error": str(error)})
        except (Exception, SystemExit) as error:  # users' code failed, which costs this client's reply alone
            return Item({"error": f"{type(error).__name__}: {error}"})
