"""Looking into a user's strategy object: copying it, taking a copy's state back, and telling what it does."""

import copy
import inspect
import pkgutil
import random
import secrets
from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord

from fedunlearn.flower.unpublished.older_api import Clients, OlderStrategy, to_parameters
from fedunlearn.storage.app import StrategyCall
from fedunlearn.system import generators, plugins

COUNTS = ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes", "num_sampled_clients")
MAY_CHANGE = ("min_", "fraction_evaluate", "num_sampled_clients")
"""How the arguments begin that have no effect on a logged round."""
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def chain(strategy: Any) -> list[Any]:
    """List a strategy, and each that it wraps, as Flower's privacy wrappers do."""
    inner = getattr(strategy, "strategy", None)
    return [strategy, *(chain(inner) if hasattr(inner, "configure_evaluate") else ())]


def own(strategy: Any) -> list[Any]:
    """List the same, without the adapter for the older API."""
    return [part for part in chain(strategy) if not isinstance(part, OlderStrategy)]


def attribute(strategy: Any, name: str, default: Any = None) -> Any:
    return next((getattr(part, name) for part in chain(strategy) if getattr(part, name, None) is not None), default)


def weight_key(strategy: Any) -> str:
    return str(attribute(strategy, "weighted_by_key", "num_examples"))


def duplicate(strategy: Any, grid: object = None) -> Any:
    """Copy a strategy deeply. An attribute that cannot be copied, such as a lock or an open file, is shared."""
    memo: dict[int, Any] = {id(part): copy.copy(part) for part in chain(strategy)} | {id(grid): grid}
    for part in chain(strategy):
        for name, value in vars(part).items():
            with suppress(Exception):
                attempt = dict(memo)
                vars(memo[id(part)])[name], memo = copy.deepcopy(value, attempt), attempt
    return memo[id(strategy)]


def adopt(strategy: Any, state: Any) -> None:
    """Give a strategy the attributes of its copy. Lists, dicts and modules change in place, as an app may hold one."""
    for ours, theirs in zip(chain(strategy), chain(state), strict=True):
        for name, new in vars(theirs).items():
            old = vars(ours).get(name)
            if old is new or name in ("strategy", "accountant") or inspect.ismethod(new):
                continue
            if isinstance(old, list) and isinstance(new, list):
                old[:] = new
            elif isinstance(old, dict) and isinstance(new, dict):
                old.clear()
                old.update(new)
            elif isinstance(old, torch.nn.Module) and isinstance(new, torch.nn.Module):
                old.load_state_dict(new.state_dict())
            else:
                vars(ours)[name] = new


def expecting(strategy: Any, most: int | None, everyone: bool = False) -> AbstractContextManager[None]:
    """Have a strategy expect at most so many nodes, and with `everyone` sample them all."""
    if most is None:
        return nullcontext()
    changes = []
    for part in chain(strategy):
        wanted = {name: min(getattr(part, name), most) for name in COUNTS if hasattr(part, name)}
        wanted |= {"fraction_train": 1.0} if everyone and hasattr(part, "fraction_train") else {}
        changes += [(part, name, value) for name, value in wanted.items()]
    return changed(changes)


@contextmanager
def changed(changes: Sequence[tuple[Any, str, object]]) -> Iterator[None]:
    """Give objects' attributes other values for as long as the block lasts."""
    originals = [getattr(part, name) for part, name, _ in changes]
    for part, name, value in changes:
        setattr(part, name, value)
    try:
        yield
    finally:
        for (part, name, value), before in zip(changes, originals, strict=True):
            if getattr(part, name) == value:  # or else the strategy has set it itself
                setattr(part, name, before)


def signature(strategy: Any) -> list[StrategyCall]:
    return [_call(type(part), part) for part in own(strategy)]


def differences(before: list[StrategyCall], now: list[StrategyCall]) -> list[str]:
    """Say how two strategies differ in what bears on training."""
    names = [[call.kind.rpartition(":")[2] for call in calls] for calls in (before, now)]
    if names[0] != names[1]:
        return [f"strategy ({' of '.join(names[0])} to {' of '.join(names[1])})"]
    return [
        f"{name} ({value!r} to {new.arguments.get(name)!r})"
        for old, new in zip(before, now, strict=True)
        for name, value in old.arguments.items()
        if new.arguments.get(name, value) != value and not name.startswith(MAY_CHANGE)
    ]


def stock(strategy: Any) -> StrategyCall | None:
    """Find the one of Flower's own strategies that aggregates as this one does, if there is one."""
    first, *inner = own(strategy)
    method = "aggregate_fit" if isinstance(strategy, OlderStrategy) else "aggregate_train"
    theirs = next(kind for kind in type(first).__mro__ if kind is object or kind.__module__.startswith("flwr."))
    same = getattr(getattr(first, method), "__func__", None) is getattr(theirs, method, False)
    rule = getattr(getattr(first, "selection_rule", None), "__module__", "flwr.")  # Bulyan takes a function
    return _call(theirs, first) if same and not inner and rule.startswith("flwr.") else None


def build(call: StrategyCall, initial: ArrayRecord) -> Any:
    """Make one of Flower's own strategies."""
    kind, arguments = pkgutil.resolve_name(call.kind), dict[str, Any](call.arguments)
    assert kind.__module__.startswith("flwr.")
    if not hasattr(kind, "aggregate_fit"):
        return kind(**arguments)
    return OlderStrategy(kind(**arguments, initial_parameters=to_parameters(initial)), Clients())


def random_state(strategy: Any) -> list[object]:
    """Describe the state of the global generators and of the strategy's own, so that a draw from any shows."""
    twins = [copy.deepcopy(vars(part)[name]) for part, name in _generators(strategy)]
    draws = [torch.rand(1, generator=g, device=g.device).item() if hasattr(g, "device") else g.random() for g in twins]
    return [generators.state(), *draws]


def reseed(strategy: Any) -> None:
    """Seed the strategy's own generators from the operating system, so that a copy does not repeat their noise."""
    for part, name in _generators(strategy):
        generator, seed = vars(part)[name], secrets.randbits(62)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed if isinstance(generator, random.Random) else divmod(seed, 2**32))


def outline(strategy: Any) -> list[object]:
    """Describe a strategy's attributes just well enough to see that a call has changed one."""
    values = (item for part in chain(strategy) for item in vars(part).items())
    return [
        (n, repr(v) if isinstance(v, float | int | str) else id(v), isinstance(v, Sized) and len(v)) for n, v in values
    ]


def _generators(strategy: Any) -> list[tuple[Any, str]]:
    found = ((part, name, value) for part in chain(strategy) for name, value in vars(part).items())
    return [(p, name) for p, name, v in found if isinstance(v, GENERATORS) and not isinstance(v, random.SystemRandom)]


def _call(kind: type[Any], strategy: Any) -> StrategyCall:
    """Describe how to make a `kind` like this strategy. One that passes arguments on may have its parents' too."""
    names = list[str]()
    for parent in kind.__mro__[:-1]:
        parameters = plugins.signature(parent.__init__).parameters.values()  # type: ignore[misc]
        names += [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    values = {name: getattr(strategy, name, None) for name in names}
    plain = {
        n: v for n, v in values.items() if isinstance(v, int | float) or (isinstance(v, str) and n.endswith("_key"))
    }
    return StrategyCall(kind=f"{kind.__module__}:{kind.__qualname__}", arguments=plain)
