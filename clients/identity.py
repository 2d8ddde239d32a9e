"""The one thing that an existing ClientApp must add: a name that outlasts Flower's node ids."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedunlearn.core.messages import Identify, Identity
from fedunlearn.errors import Refused
from fedunlearn.flower import wire


def identify(app: ClientApp) -> ClientApp:
    """Have the app tell the server its node's `client-id`, or else its `partition-id`."""

    @app.query(Identify.message_type.removeprefix("query."))
    def answer(message: Message, context: Context) -> Message:
        name = context.node_config.get("client-id", context.node_config.get("partition-id"))
        if name is None:
            raise Refused("""this node has no name. Start it with --node-config 'client-id="NAME"'.""")
        return wire.reply(Identity(client=str(name)), message)

    return app
