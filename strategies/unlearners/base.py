"""What an unlearner is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from flwr.serverapp import Grid

from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Guarantee, Request
from fedunlearn.ledger.store import Staged
from strategies.base import RunStrategy

S = TypeVar("S", bound=RunStrategy)


@dataclass(frozen=True)
class Candidate:
    """A result that is not yet live."""

    guarantee: Guarantee
    staged: Sequence[Staged] = ()
    """Each replaces the artefact of its name, and whatever was made from that one goes."""
    client_rounds: int = 0
    details: Mapping[str, Any] = field(default_factory=dict)
    """For the receipt: figures and hashes, never tensors."""


class Unlearner(ABC, Generic[S]):
    """It keeps no state and changes nothing that is live: it reads the run, may ask clients for work, and
    returns a candidate. The target is already barred, so the strategy leaves it out of any round."""

    promise: ClassVar[Guarantee]
    needs_clients: ClassVar[bool] = False
    """Whether it can do nothing with every client offline."""

    @abstractmethod
    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        """Why it cannot answer this request on this run, if it cannot."""

    @abstractmethod
    def unlearn(self, strategy: S, grid: Grid, request: Request) -> Candidate: ...
