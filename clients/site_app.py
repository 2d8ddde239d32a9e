"""The ClientApp of a real site. Its node's config names its `data`, its `state`, what it `runs` and that `code`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from clients.app import build
from clients.handlers import HANDLERS
from fedunlearn import draws, wire
from fedunlearn.data.client_files import read_holding
from fedunlearn.data.holding import Holding
from fedunlearn.data.omitted import Omitted
from fedunlearn.data.source import describe_file
from fedunlearn.deployment.description import Describe
from fedunlearn.deployment.model_code import PRETRAINED, pretrained_folder, site_code
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.manifest import Brief
from fedunlearn.messages import Described
from fedunlearn.models.building import BUILT_IN
from fedunlearn.models.settings import HUB
from fedunlearn.settings.definition import comma_list

logger = logging.getLogger("fedunlearn")


def _load(brief: Brief, context: Context, omitted: Omitted) -> Holding:
    node = context.node_config
    register = Path(str(node["state"])) / "runs" / f"{draws.seed_for(brief.run):016x}"
    with _kept_at_the_site():
        return read_holding(Path(str(node["data"])), brief.settings, brief.data, register, omitted)


def _describe(message: Message, context: Context) -> Message:
    task = wire.decode(message.content, Describe)
    with _kept_at_the_site():
        described = describe_file(Path(str(context.node_config["data"])), task.settings, task.excluded_rows)
    return Message(wire.encode(Described(data=described)), reply_to=message)


def _work(message: Message, context: Context) -> Message:
    brief, node = Brief.model_validate_json(wire.text(message.content, "brief")), context.node_config
    allowed = comma_list(str(node["runs"]))
    tokenizer = brief.data.tokens.tokenizer if brief.data.tokens else ""
    if unknown := site_code(brief.settings).difference(BUILT_IN, allowed):
        raise Refused(f'its bundle does not list "{min(unknown)}", so it will not run that.')
    if tokenizer not in ("", brief.settings.model.pretrained):
        raise Refused(f'the tokenizer "{tokenizer}" is not its model\'s, so it will not load that.')
    local = _with_own_code(brief, Path(str(node["code"])))
    message.content["brief"] = wire.text_record(local.model_dump_json())
    return _handlers(message, context)


def _with_own_code(brief: Brief, code: Path) -> Brief:
    """The bundle's copies stand in for the server's folders."""
    fields: dict[str, Any] = brief.model_dump() | {"home": code}
    if pretrained_folder(brief.settings):
        fields["settings"]["model"]["name"] = f"{HUB}{code / PRETRAINED}"
        fields["data"]["tokens"] = brief.data.tokens and {"tokenizer": str(code / PRETRAINED)}
    return Brief.model_validate(fields)


def _answer(message: Message, context: Context) -> Message:
    kind = message.metadata.message_type
    try:
        reply = (_describe if kind == Describe.message_type else _work)(message, context)
    except FedUnlearnError as error:
        reason = str(error)
    except Exception as error:  # users' code failed, in words that may quote rows
        logger.exception("Failed to answer %s.", kind)
        reason = f"{type(error).__name__}, which the site's own log explains"
    else:
        logger.info("Answered %s.", kind, extra={"fields": {"event": "answered", "type": kind}})
        return reply
    logger.warning("Declined %s: %s", kind, reason, extra={"fields": {"event": "declined", "type": kind}})
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason[:2000]), reply_to=message)


@contextmanager
def _kept_at_the_site() -> Iterator[None]:
    """What is wrong with a file is said in its own cells, ids and path."""
    try:
        yield
    except Refused as error:
        logger.error("%s", error, extra={"fields": {"event": "bad-data"}})
        raise Refused("its data cannot be used, as the site's own log explains.") from None


_handlers, app = build(_load), ClientApp()
for _kind in (Describe.message_type, *(task.message_type for task in HANDLERS)):
    _category, _, _action = _kind.partition(".")
    getattr(app, _category)(_action or "default")(_answer)
