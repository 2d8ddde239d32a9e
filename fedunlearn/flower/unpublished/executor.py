"""What stands at a site where Flower's SuperExec would.

That starts a process, and so imports torch, for each message, and runs whatever code the server sends. This stays up,
and runs only what the site has installed.
"""

import faulthandler
import time

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullAppMessagesRequest, PullTaskInputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

POLL_SECONDS = 0.02, 0.5
"""Polling is fast after a message, as another tends to follow, and slows down."""


def serve(app: ClientApp, port: int, secret: bytes) -> None:
    """Run a ClientApp on whatever the SuperNode at this port receives, for ever."""
    signer = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=["/flwr.proto.Runtime/AcquireTask"])
    node, idle_since = _client(port, signer), time.monotonic()
    while True:
        if token := node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])).token:
            with _client(port, RuntimeTokenHttpInterceptor(token)) as task:
                _run(app, task)
            idle_since = time.monotonic()
        time.sleep(min(max(POLL_SECONDS[0], (time.monotonic() - idle_since) / 20), POLL_SECONDS[1]))


def _client(port: int, credential: SuperExecAuthHttpInterceptor | RuntimeTokenHttpInterceptor) -> RuntimeHttpClient:
    retry = make_simple_http_retry_invoker()
    return RuntimeHttpClient.from_server_address(f"127.0.0.1:{port}", True, None, [credential], retry_invoker=retry)


def _run(app: ClientApp, task: RuntimeHttpClient) -> None:
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(task))
    heartbeat.start()
    message, context = _receive(task)
    # A model that hangs would keep the site out for ever. Once nobody waits for it, show where it is, and restart.
    faulthandler.dump_traceback_later(message.metadata.ttl, exit=True)
    reply = app(message, context)
    faulthandler.cancel_dump_traceback_later()
    push_message(task, reply, context)
    heartbeat.stop()
    push_task_output(task, None, SubStatus.COMPLETED, "")


def _receive(task: RuntimeHttpClient) -> tuple[Message, Context]:
    given = task.PullTaskInput(PullTaskInputRequest())
    run, node = given.run.run_id, Node(node_id=given.context.node_id)
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = given.task_id, run, node.node_id
    (tree,) = task.PullMessages(PullAppMessagesRequest()).message_object_trees
    message = pull_and_inflate_object_from_tree(
        tree,
        calls.make_pull_object_fn_protobuf(task.PullObject, node, run),
        calls.make_confirm_message_received_fn_protobuf(task.ConfirmMessageReceived, node, run),
        return_type=Message,
        initial_backoff=POLL_SECONDS[0],  # the SuperNode may still be fetching it
        backoff_cap=POLL_SECONDS[1],
        max_tries_per_object=None,
    )
    message.metadata.__dict__["_message_id"] = tree.object_id
    return message, context_from_proto(given.context)
