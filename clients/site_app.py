"""The ClientApp of a real site: `python -m fedunlearn.clients.site_app PORT SECRET`, as its supervisor runs it.

Its node's config names its `data`, its `state`, what it `runs` and that `code`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import Context, Message

from fedunlearn.clients.app import build, read
from fedunlearn.clients.handlers import HANDLERS, handle
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core import seeding
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Body, ClientTask, Described
from fedunlearn.core.section import comma_list
from fedunlearn.data.client_files import read_client_data
from fedunlearn.data.source import describe_file
from fedunlearn.deployment.description import Describe
from fedunlearn.deployment.model_code import PRETRAINED, pretrained_folder
from fedunlearn.deployment.supervisor import supervised
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished import executor
from fedunlearn.models.building import BUILT_IN
from fedunlearn.settings.model import HUB
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.system import compute
from fedunlearn.system.console import event, logger
from fedunlearn.system.processes import wait_for_port

_models = ModelCache()


def _answer(task: type[ClientTask[Any]], message: Message, context: Context) -> Body:
    kind = task.message_type
    try:
        reply = _describe(message, context) if task is Describe else _work(task, message, context)
    except FedUnlearnError as error:
        failure = Failure.of(error)
    except Exception as error:  # users' code failed, in words that may quote rows
        logger.exception("Failed to answer %s.", kind)
        failure = Failure(f"{type(error).__name__}, which the site's own log explains", Cause.CODE_RAISED)
    else:
        logger.info("Answered %s.", kind, extra=event("answered", type=kind))
        return reply
    logger.warning("Declined %s: %s", kind, failure, extra=event("declined", type=kind))
    raise failure


def _describe(message: Message, context: Context) -> Described:
    task = wire.decode(message.content, Describe)
    with _hiding_data_errors():
        return Described(data=describe_file(Path(str(context.node_config["data"])), task.settings, task.excluded))


def _work(task: type[ClientTask[Any]], message: Message, context: Context) -> Body:
    node = context.node_config
    config, given = read(task, message.content, str(node["client-id"]))
    if unknown := config.settings.site_code.difference(BUILT_IN, comma_list(str(node["runs"]))):
        raise Refused(f'its bundle does not list "{min(unknown)}", so it will not run that.')
    file, state, code = (Path(str(node[name])) for name in ("data", "state", "code"))
    config = _with_own_code(config, code)
    with compute.reproducible(config.settings):
        with _hiding_data_errors():
            index = state / "runs" / f"{seeding.seed_for(config.run):016x}"
            data = read_client_data(file, config.settings, config.data, index, given.omitted)
        return handle(Site(given.client, config, data, given.omitted, state, _models, node), given.task, HANDLERS)


def _with_own_code(config: RunConfig, code: Path) -> RunConfig:
    """Put the bundle's copies in place of the server's folders."""
    fields: dict[str, Any] = config.model_dump() | {"home": code}
    if pretrained_folder(config.settings):
        fields["settings"]["model"]["name"] = f"{HUB}{code / PRETRAINED}"
    return RunConfig.model_validate(fields)


@contextmanager
def _hiding_data_errors() -> Iterator[None]:
    """Log what is wrong with a file, as the message quotes its cells, ids and path, and tell the server none of it."""
    try:
        yield
    except Refused as error:
        logger.error("%s", error, extra=event("bad-data"))
        raise Refused("its data cannot be used, as the site's own log explains.") from None


app = build(_answer, [Describe, *HANDLERS])

if __name__ == "__main__":
    with supervised(secret := Path(sys.argv[2])):
        wait_for_port(int(sys.argv[1]))
        executor.serve(app, int(sys.argv[1]), secret.read_bytes())
