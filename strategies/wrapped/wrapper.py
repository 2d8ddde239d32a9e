"""`fedunlearn.wrap`: an app's own strategy, with the round log, erasure and the service."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message
from flwr.server.strategy import Strategy as OlderInterface
from flwr.serverapp.strategy import Result, Strategy

from fedunlearn.errors import Refused
from fedunlearn.flower.unpublished import frames, older_api
from fedunlearn.settings.hooks import HookSettings
from fedunlearn.storage.folder import is_run
from fedunlearn.strategies.wrapped.opening import refuse_trees
from fedunlearn.strategies.wrapped.session import OnErasure, Session, Wrapping
from fedunlearn.system import plugins
from fedunlearn.system.console import log_to_stderr

SETTABLE = ["seed", "serve", "serve-certificate", "serve-key", "threads", "log.precision", "log.window"]
SETTABLE += [f"hooks.{name}" for name in HookSettings().model_dump()]
CALLS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


def wrap(
    strategy: Any, out: str | Path, settings: Mapping[str, Any] | None = None, on_erasure: OnErasure | None = None
) -> Any:
    """Give a Flower strategy, of the current API or the older one, a run folder `out` from which it can forget.

    What comes back is used as the strategy was. `on_erasure(arrays, receipt)` is called for each new model.
    """
    if foreign := set(settings or {}).difference(SETTABLE):
        raise Refused(f'a wrapped app cannot set "{min(foreign)}"; it can set {", ".join(SETTABLE)}.')
    if not hasattr(strategy, "aggregate_train") and not hasattr(strategy, "aggregate_fit"):
        raise Refused(f"a {type(strategy).__name__} is not a Flower strategy. Put the app's aggregation into one.")
    refuse_trees(strategy)
    kind = Wrapped if hasattr(strategy, "aggregate_train") else WrappedOlder
    return kind(strategy, Wrapping(Path(out), dict(settings or {}), on_erasure))


class _Shell:
    """Its attributes are the strategy's own."""

    _inner: Any
    _wrapping: Wrapping
    _session: Session | None

    def __init__(self, strategy: Any, wrapping: Wrapping) -> None:
        vars(self).update(_inner=strategy, _wrapping=wrapping, _session=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)

    def stop_serving(self) -> None:
        """Stop taking requests, and let go of the run folder."""
        if self._session:
            self._session.close()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop_serving()
            raise


@Strategy.register
class Wrapped(_Shell):
    def start(self, *arguments: Any, **named: Any) -> Any:
        """Run the strategy's own `start`. A result's arrays are the served model, with every erasure so far."""
        log_to_stderr()
        strategy, given = self._inner, plugins.signature(self._inner.start).bind(*arguments, **named)
        values = _arguments(strategy, given)
        session = Session(
            strategy, self._wrapping, values["grid"], values.get("num_rounds", 10**9), values.get("timeout")
        )
        vars(self)["_session"] = session
        swaps: dict[int, object] = {id(values["grid"]): session.grid()}
        if evaluate := values.get("evaluate_fn"):
            swaps[id(evaluate)] = lambda number, arrays: evaluate(number, arrays) if session.is_new(number) else None
        with self._closing_on_error():
            with _intercepted(strategy, session):
                swapped = {name: swaps.get(id(value), value) for name, value in named.items()}
                result = strategy.start(*(swaps.get(id(value), value) for value in arguments), **swapped)
            if isinstance(result, Result):
                session.on_change = partial(setattr, result, "arrays")
            session.finish()
        return result


def _arguments(strategy: Any, given: inspect.BoundArguments) -> dict[str, Any]:
    """Name the arguments of `start`. One that is overridden may pass them on to Flower's without naming them."""
    given.apply_defaults()
    kinds = {parameter.kind: name for name, parameter in given.signature.parameters.items()}
    more, named = (
        given.arguments.get(kinds.get(kind, ""), ())
        for kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    )
    usual = list(plugins.signature(Strategy.start).parameters.values())[1:]
    defaults = {p.name: p.default for p in usual if p.default is not p.empty} if more or named else {}
    rest = [parameter.name for parameter in usual if parameter.name not in given.arguments]
    values = defaults | dict(zip(rest, more, strict=False)) | dict(named) | given.arguments
    if "grid" not in values:
        raise Refused(f"{type(strategy).__name__}.start has no argument `grid`, so its nodes cannot be found.")
    return values


@contextmanager
def _intercepted(strategy: Any, session: Session) -> Iterator[None]:
    """Pass the loop's calls to the session. While one lasts, the strategy is as it was, for the session to use."""
    own = {name: vars(strategy)[name] for name in CALLS if name in vars(strategy)}

    def remove() -> None:
        for name in CALLS:
            vars(strategy).pop(name, None)
        vars(strategy).update(own)

    def install() -> None:
        vars(strategy).update({name: hook(name) for name in CALLS})

    def hook(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            remove()
            try:
                values = list(
                    plugins.signature(getattr(Strategy, name)).bind(None, *arguments, **named).arguments.values()
                )
                return getattr(session, name)(*values[1:4])
            finally:
                install()

        return call

    install()
    try:
        yield
    finally:
        remove()


@OlderInterface.register
class WrappedOlder(_Shell):
    """Flower's own server runs the loop, so the run lasts from the first call to the last round's evaluation."""

    _clients: older_api.Clients
    _sent: list[Message]

    def initialize_parameters(self, client_manager: Any) -> Any:
        log_to_stderr()
        parameters, clients = self._inner.initialize_parameters(client_manager), older_api.Clients(client_manager)
        rounds, timeout = frames.planned_rounds() or (10**9, None)
        session = Session(
            older_api.OlderStrategy(self._inner, clients), self._wrapping, clients.grid(), rounds, timeout
        )
        vars(self).update(_session=session, _clients=clients)
        if not is_run(session.out):
            return parameters
        with self._closing_on_error():
            session.open(parameters and older_api.to_arrays(parameters), ConfigRecord())
            return older_api.to_parameters(session.arrays())

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return self._configure("configure_train", server_round, parameters)

    def aggregate_fit(self, server_round: int, results: Any, failures: Any, *more: Any, **named: Any) -> Any:
        if more or named:
            raise Refused("the app's server passes its own state to `aggregate_fit`. Keep that state in the strategy.")
        arrays, metrics = self._call("aggregate_train", server_round, older_api.replies(self._sent, results, failures))
        return None if arrays is None else older_api.to_parameters(arrays), metrics or {}

    def configure_evaluate(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        instructions = self._configure("configure_evaluate", server_round, parameters)
        if not instructions:
            self._end_after(server_round)
        return instructions

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        scores = self._call("aggregate_evaluate", server_round, older_api.replies(self._sent, results, failures))
        self._end_after(server_round)
        return scores

    def evaluate(self, server_round: int, parameters: Any) -> Any:
        return self._inner.evaluate(server_round, parameters) if self._running().is_new(server_round) else None

    def _configure(self, name: str, number: int, parameters: Any) -> Any:
        vars(self)["_sent"] = sent = self._call(name, number, older_api.to_arrays(parameters), ConfigRecord())
        if not sent and name == "configure_train":  # the older server then goes on without a call to aggregate
            self._call("aggregate_train", number, [])
        return self._clients.instructions(sent)

    def _end_after(self, number: int) -> None:
        if number == self._running().rounds:
            self._call("finish")

    def _call(self, name: str, *arguments: Any) -> Any:
        with self._closing_on_error():
            return getattr(self._running(), name)(*arguments)

    def _running(self) -> Session:
        if self._session is None:
            raise Refused("the app's server never called `initialize_parameters`, which starts a wrapped run.")
        return self._session
