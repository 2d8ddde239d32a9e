"""What an unlearner is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel
from torch import nn

from fedunlearn.core.schema import Schema
from fedunlearn.core.section import Options
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Guarantee, Outcome, Request, Target
from fedunlearn.storage.store import Staged
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RunStrategy


class Report(BaseModel, frozen=True):
    """A method's account of its work, which becomes a receipt's `details`. It holds figures, never tensors."""

    note: str | None = None

    def details(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


@dataclass(frozen=True)
class Candidate:
    """A result that is not yet live."""

    guarantee: Guarantee | None
    """None for a restore."""
    staged: Sequence[Staged] = ()
    """Each replaces the artefact of its name, and whatever was made from that one goes."""
    retired: Sequence[str] = ()
    """Names of artefacts that go without a replacement."""
    follows_up: Sequence[str] = ()
    """From `after_training`: the ids of the requests that this completes. Each gets a follow-up receipt."""
    client_rounds: int = 0
    client_work: float = 0.0
    """The rows that clients trained on, as a share of those that retraining takes."""
    report: Report = field(default_factory=Report)
    outcome: Outcome | None = None
    qualifications: Sequence[str] = ()
    """Whatever the method knows that limits the guarantee."""


class Unlearner[S: RunStrategy](ABC):
    """A way to answer requests, which keeps no state and changes nothing that is live.

    It reads the run, may ask clients for work, and returns a candidate. The target is already barred, so the strategy
    leaves it out of any round.
    """

    name: ClassVar[str]
    options: ClassVar[type[Options]] = Options
    """The options that it takes."""
    can_hold: ClassVar[bool] = False
    strategy: ClassVar[type[RunStrategy]]
    """The kind of run that it works on."""
    promise: ClassVar[Guarantee]
    checks_rows: ClassVar[bool] = False
    """Whether it has the client confirm a request's record ids itself."""
    afresh: ClassVar[bool] = False
    """Whether it takes nothing on trust that clients can compute again."""

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        """Say why it cannot answer this request on this run, if it cannot."""
        return None

    def inspect(self, model: nn.Module, schema: Schema, settings: Settings) -> dict[str, Any]:
        """Give the fields of a new run's manifest that spare its requests from building the model."""
        return {}

    def is_default_for(self, target: Target) -> bool:
        """Say whether a request that names no method may get this one."""
        return True

    def needs_clients(self, request: Request) -> bool:
        """Say whether it can do nothing for this request with every client offline."""
        return bool(request.target.client_rows)

    def needs_model(self, folder: RunFolder, request: Request) -> bool:
        """Say whether the user's model must be built for this request, here or at clients."""
        return True

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        """List the clients whose rows it needs, each with the logged rounds that it may have to run again."""
        return {}

    def can_spare(self, folder: RunFolder, request: Request, clients: Collection[str]) -> bool:
        """Say whether it can answer the request, and cost them nothing, while these of those clients are away."""
        return False

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        """Describe the work that the request would cost, for `--dry-run`."""
        return {}

    def withdraw(self, strategy: S, request: Request) -> Sequence[str]:
        """Name the artefacts that must leave the served model at once, before the work starts."""
        return ()

    @abstractmethod
    def unlearn(self, strategy: S, backend: Backend, request: Request) -> Candidate:
        """Answer a request. Raise `FedUnlearnError` on failure, and `Refused` where it turns out to be void."""

    def put_back(self, strategy: S, backend: Backend, request: Request) -> Candidate:
        """Make again what it withdrew for a request that has turned out to be void."""
        return Candidate(None)

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        """Say whether it would train from nothing for this request, if the schema changed."""
        return False

    def start_over(self, strategy: S, backend: Backend, request: Request) -> Candidate | None:
        """Answer by training from nothing, under the new schema that `strategy` sees. None where it cannot."""
        return None

    def outlasts_hold(self, folder: RunFolder) -> Candidate:
        """Give what it has stored or lifted since a hold began, and must stay so when that hold is undone."""
        return Candidate(None)

    def mend(self, strategy: S, backend: Backend) -> Candidate | None:
        """Make again what training or another method's erasure has outdated."""
        return None

    def after_training(self, strategy: S, backend: Backend) -> Candidate | None:
        """Do the work that had to wait for the last round."""
        return self.mend(strategy, backend)
