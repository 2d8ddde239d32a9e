"""The methods by name, and which of them a request gets."""

from typing import Any

from fedunlearn.errors import Refused, suggest
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request
from strategies.unlearners.base import Unlearner
from strategies.unlearners.lmcleaner import LMCleaner
from strategies.unlearners.retrain import Retrain

# In the order in which a request that names no method tries them.
UNLEARNERS: dict[str, Unlearner[Any]] = {"lmcleaner": LMCleaner(), "retrain": Retrain()}


def choose(folder: RunFolder, request: Request) -> Request:
    """The request with its method and that method's promise filled in, or else a refusal."""
    if request.method is not None and request.method not in UNLEARNERS:
        raise Refused(
            f'unknown method "{request.method}".{suggest(request.method, UNLEARNERS)} '
            f"The methods are {', '.join(UNLEARNERS)}."
        )
    refusal = None
    for name in UNLEARNERS if request.by_default else [str(request.method)]:
        refusal = UNLEARNERS[name].refusal(folder, request)
        if refusal is None:
            return request.but(method=name, guarantee=UNLEARNERS[name].promise)
    raise Refused(f"{name} cannot forget {request.target}: {refusal}")
