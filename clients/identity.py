"""The client side of a wrapped app: a name that outlasts Flower's node ids, and what an erasure needs of a client."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedunlearn.clients import app_state
from fedunlearn.core import seeding
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Identify, Identity
from fedunlearn.core.omitted import NOTHING, RowNames
from fedunlearn.errors import Refused
from fedunlearn.flower import notes, wire
from fedunlearn.flower.notes import Directions, Remarks
from fedunlearn.system.generators import privately_seeded


@dataclass
class _RowsSeen:
    omitted: RowNames = NOTHING
    found: set[str] = field(default_factory=set)
    """The omitted names that the client's rows have."""
    kept: int = 0
    calls: int = 0

    @property
    def all_omitted(self) -> bool:
        return bool(self.found) and not self.kept


_rows: ContextVar[_RowsSeen] = ContextVar("rows")


def identify(app: Any, name: str | None = None) -> Any:
    """Have a ClientApp give its node's `client-id`, or else its `partition-id`, and take part in erasures.

    For `start_simulation` or `start_client`, pass the `client_fn` and use the one that comes back. `name` is for a
    client that has no node config.
    """
    if not isinstance(app, ClientApp):
        from fedunlearn.flower.unpublished.proxies import AppClient  # Flower's older API is slow to import

        def client_fn(context: Context) -> AppClient:
            return AppClient(identify(ClientApp(app), name), context)

        return client_fn
    if not isinstance(app, _Identified):
        own = type(app)
        app.__class__ = _Identified if own is ClientApp else type(own.__name__, (_Identified, own), {})
    vars(app)["_name"] = name
    return app


def kept_rows(ids: Iterable[object]) -> list[int]:
    """Give the positions of the rows that have not been forgotten, for a wrapped client with these record ids.

    Call it each time that the client trains, and train on those rows alone.

    >>> kept_rows(["a", "b"])
    [0, 1]
    """
    seen, names = _rows.get(_RowsSeen()), [str(getattr(n, "item", lambda n=n: n)()) for n in ids]
    places = seen.omitted.positions(seeding.keys_for(names), "record")
    seen.found.update(seen.omitted.rows[place] for place in places[places >= 0])
    seen.kept, seen.calls = seen.kept + int((places < 0).sum()), seen.calls + 1
    return [position for position, place in enumerate(places.tolist()) if place < 0]


class _Identified(ClientApp):
    """Stands outside the app's mods and its lifespan, so that they see only the app's own messages."""

    _name: str | None

    def __call__(self, message: Message, context: Context) -> Message:
        message.content, directions = notes.detach(message.content, Directions)
        seed = app_state.private_seed(context.state, directions.draw, message.content) if directions else None
        with app_state.lineage(context.state, directions) if directions else nullcontext():
            if message.metadata.message_type == Identify.message_type:
                return wire.reply(self._identity(context), message)
            if directions is None:
                return super().__call__(message, context)
            return self._directed(message, context, directions, seed)

    def _identity(self, context: Context) -> Identity:
        name = self._name or context.node_config.get("client-id", context.node_config.get("partition-id"))
        if name is None:
            raise Refused("""this node has no name. Start it with --node-config 'client-id="NAME"'.""")
        secure = not self._mod_names.isdisjoint(("secaggplus_mod", "secagg_mod"))
        return Identity(client=str(name), aggregates_securely=secure, adds_noise="LocalDpMod" in self._mod_names)

    def _directed(self, message: Message, context: Context, directions: Directions, seed: bytes | None) -> Message:
        fresh = secrets.token_bytes(32) if directions.fresh_noise and "LocalDpMod" in self._mod_names else None
        seed = fresh if seed is None else seed
        seen = _RowsSeen(RowNames(rows=directions.omitted, key=directions.id_key))
        training, token = message.metadata.message_type.startswith("train"), _rows.set(seen)
        try:
            with nullcontext() if seed is None else privately_seeded(seed):
                reply = super().__call__(message, context)
        except Exception:
            if not (training and seen.all_omitted):  # with no rows, most training code fails
                raise
        finally:
            _rows.reset(token)
        if training and (failure := _misuse(seen, directions)):
            return wire.reply(failure, message)
        if training and reply.has_content():
            remarks = Remarks(keeps_state=bool(context.state), leaves_out_rows=bool(seen.calls))
            reply.content = notes.attach(reply.content, remarks)
        return reply

    @cached_property
    def _mod_names(self) -> frozenset[str]:
        return frozenset(_callables(list(vars(self).values()), set()))


def _misuse(seen: _RowsSeen, directions: Directions) -> Failure | None:
    if seen.omitted.rows and not seen.calls:
        return Failure("it has rows to leave out, but trained without calling `fedunlearn.kept_rows`")
    if unknown := set(directions.named) - seen.found:
        return Failure(f'the request is void: it has no row "{min(unknown)}"', Cause.UNKNOWN_ROWS)
    return Failure("it has no rows to train on", Cause.NO_ROWS) if seen.all_omitted else None


def _callables(value: object, seen: set[int]) -> Iterator[str]:
    """Name the functions and callable objects that an app is made of. Flower keeps its mods in closures."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if callable(value):
        yield getattr(value, "__name__", type(value).__name__)
        in_flower = str(getattr(value, "__module__", "")).startswith("flwr")
        parts = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()] if in_flower else []
    else:
        parts = list(value.values() if isinstance(value, dict) else value) if isinstance(value, dict | list) else []
    for part in parts:
        yield from _callables(part, seen)
