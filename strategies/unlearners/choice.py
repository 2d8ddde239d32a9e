"""Which method a request gets."""

from typing import Any

from fedunlearn.errors import Malformed, Refused, suggest
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.strategies.table import strategy_of
from fedunlearn.strategies.unlearners.base import Unlearner
from fedunlearn.strategies.unlearners.table import UNLEARNERS


def unlearner(folder: RunFolder, name: str | None) -> Unlearner[Any]:
    methods = available(folder)
    if name in methods:
        return methods[name]
    known = {method.name for method in UNLEARNERS}
    problem = (
        f'{name} does not work on a run with strategy = "{folder.settings.strategy}".'
        if name in known
        else f'unknown method "{name}".{suggest(str(name), known)}'
    )
    raise (Refused if name in known else Malformed)(f"{problem} This run's methods are {', '.join(methods)}.")


def choose(folder: RunFolder, request: Request) -> Request:
    """Fill in a request's method and that method's promise, or refuse it."""
    defaults = [method for method in available(folder).values() if method.is_default_for(request.target)]
    refusals = []
    for method in defaults if request.by_default else [unlearner(folder, request.method)]:
        foreign = [name for name in request.options if name not in method.options.model_fields]
        foreign += ["hold"] if request.hold and not method.can_hold else []
        refusal = f"it does not take {foreign[0]}." if foreign else method.refusal(folder, request)
        if refusal is None:
            return request.but(method=method.name, guarantee=method.promise)
        refusals.append(f"{method.name} cannot forget {request.target}: {refusal}")
    raise Refused(refusals[0])


def available(folder: RunFolder) -> dict[str, Unlearner[Any]]:
    return {method.name: method for method in UNLEARNERS if issubclass(strategy_of(folder.settings), method.strategy)}
