"""The SuperLink, from the one process that may control it. Flower's unpublished parts on the server are here."""

from pathlib import Path

from flwr.app import Array, Context, Message, RecordDict
from flwr.app.message.arraychunk import ArrayChunk
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullAppMessagesRequest, PullTaskInputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_object import get_object_head_values_from_object_content, iterate_object_tree
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

APP = b"""\
[project]
name = "fedunlearn-deployed"
version = "1.0.0"
description = "FedUnlearn"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedunlearn"

[tool.flwr.app.components]
serverapp = "fedunlearn.strategies.deployed.server_app:app"
clientapp = "fedunlearn.clients.site_app:app"
"""
"""All that the run's FAB holds. The code is that which each machine has installed."""


class Link(HttpGrid):
    """Flower's grid for a new run, which this process starts and then takes up, as a SuperExec would."""

    def __init__(self, address: str, authority: bytes, secret: bytes) -> None:
        self.address, retry = address, make_simple_http_retry_invoker()
        self._control = ControlHttpClient.from_server_address(address, False, authority, [], retry_invoker=retry)
        fab, _ = build_fab_from_files({"pyproject.toml": APP})
        self._control.StartRun(StartRunRequest(fab=Fab(content=fab)))
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods=["/flwr.proto.Runtime/AcquireTask"]
        )
        with RuntimeHttpClient.from_server_address(address, False, authority, [signer]) as runtime:
            token = runtime.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token
        super().__init__(address, root_certificates=authority, token=token)
        task = self._runtime_client.PullTaskInput(PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self.set_run(run_from_proto(task.run))
        HeartbeatSender(make_task_heartbeat_fn_http(self._runtime_client)).start()

    def context(self, deployment: Path, gate: int) -> Context:
        return Context(self.run.run_id, self.node.node_id, {}, RecordDict(), {"folder": str(deployment), "gate": gate})

    def register(self, public_key: bytes) -> int:
        return self._control.RegisterNode(RegisterNodeRequest(public_key=public_key)).node_id

    def reply_to(self, instruction: str) -> Message:
        """Fetch the reply to an instruction, and raise where it is not whole or not well formed.

        `pull_messages` would wait for minutes on a missing part, and fetch a part as often as the reply names it.
        """
        client = self._runtime_client
        (tree,) = client.PullMessages(PullAppMessagesRequest(message_ids=[instruction])).message_object_trees
        try:
            names = {part.object_id for part in iterate_object_tree(tree)}
            pull = make_pull_object_fn_protobuf(client.PullObject, self.node, self.run.run_id)
            return assemble(tree.object_id, pull_objects(list(names), pull, max_tries_per_object=1))
        finally:
            self.discard(tree.object_id)

    def discard(self, message_id: str) -> None:
        """Free a message's contents, which the SuperLink would keep for as long as nobody collected them."""
        received = ConfirmMessageReceivedRequest(node=self.node, run_id=self.run.run_id, message_object_id=message_id)
        self._runtime_client.ConfirmMessageReceived(received)


def assemble(root: str, parts: dict[str, bytes]) -> Message:
    """Build a message from its parts.

    Flower takes an array for another's chunk, so a few bytes could multiply their size at each level.
    """
    heads = {name: get_object_head_values_from_object_content(part) for name, part in parts.items()}
    for kind, children, _ in heads.values():
        if kind == Array.__name__ and any(heads[child][0] != ArrayChunk.__name__ for child in children):
            raise ValueError("an array is made of something other than chunks")
    if not isinstance(message := inflate_object_from_contents(root, parts), Message):
        raise ValueError("it is not a message")
    return message
