"""Which client each of Flower's nodes is."""

import time
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Identify, Identity
from fedunlearn.errors import Refused
from fedunlearn.flower import wire
from fedunlearn.flower.exchange import exchange
from fedunlearn.system.console import logger

JOIN_SECONDS = 0.5


@dataclass
class NodeNames:
    grid: Grid
    timeout: float
    keys: dict[str, str] = field(default_factory=dict)
    """Each client's public key, as first seen. In a simulation nodes have none that lasts."""
    identities: dict[str, Identity] = field(default_factory=dict)
    _clients: dict[int, str | None] = field(default_factory=dict)

    def wait(self, nodes: int) -> None:
        """Wait until there are that many nodes, and no more are arriving."""
        count = -1
        while (now := len(list(self.grid.get_node_ids()))) < max(nodes, 1) or now != count:
            count = now
            time.sleep(JOIN_SECONDS)

    def online(self) -> dict[str, int]:
        """Find each client's node, in the grid's own order. A node that is new is asked for its name."""
        nodes = dict.fromkeys(self.grid.get_node_ids())
        # A node keeps its id when it comes back, and one that left before it answered must be asked again.
        self._clients = {node: client for node, client in self._clients.items() if client or node in nodes}
        new = sorted(set(nodes).difference(self._clients))
        asked = [Message(wire.encode(Identify()), node, Identify.message_type) for node in new]
        reasons, keys = [], {node.node_id: node.public_key for node in self.grid.get_nodes()} if new else {}
        for node, reply in zip(new, exchange(self.grid, asked, self.timeout), strict=True):
            if isinstance(said := wire.result(reply, Identity), Failure):
                self._clients[node] = None
                reasons.append(str(said))
            else:
                self._clients[node] = self._admit(said.client, keys.get(node, b""), set(nodes))
                self.identities |= {said.client: said} if self._clients[node] else {}
        if reasons and not any(self._clients.values()):
            raise Refused(
                f"a node did not say which client it is. Call `fedunlearn.identify(app)` on the ClientApp. {reasons[0]}"
            )
        for reason in reasons:
            logger.warning("A node did not say which client it is, and takes no part: %s", reason)
        return {client: node for node in nodes if (client := self._clients[node])}

    def _admit(self, client: str, public_key: bytes, online: set[int]) -> str | None:
        key = public_key.hex() if public_key.startswith(b"-----BEGIN") else ""
        taken = any(name == client and node in online for node, name in self._clients.items())
        renamed = key and key in self.keys.values() and self.keys.get(client) != key
        if taken or renamed or self.keys.setdefault(client, key) != key:
            logger.warning('A node that calls itself "%s" is not that client, and takes no part.', client)
            return None
        return client
