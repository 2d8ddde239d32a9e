"""The engine of `flwr run`: a worker on each of Flower's simulated nodes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from simulations.engines.packed import STARTUP_SECONDS, Pack
from simulations.engines.packs import pack, unpack
from strategies.exchange import exchange

PACK = "pack"


@dataclass(frozen=True)
class Nodes:
    grid: Grid

    def count(self) -> int:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not (nodes := list(self.grid.get_node_ids())):  # they register after the ServerApp has started
            if time.monotonic() > deadline:
                raise FedUnlearnError(f"Flower started no node within {STARTUP_SECONDS:g} s.")
            time.sleep(0.05)
        return len(nodes)

    def run(self, packs: Sequence[Pack], timeout: float) -> list[Pack | None]:
        nodes = sorted(self.grid.get_node_ids())
        messages = [Message(pack(items), node, f"query.{PACK}") for items, node in zip(packs, nodes, strict=False)]
        # The nodes may all share one actor, and so run one after another.
        replies = exchange(self.grid, messages, timeout * len(messages))
        return [unpack(reply.content) if reply and reply.has_content() else None for reply in replies]
