"""What was asked, and the receipt that it grows into."""

import hashlib
import secrets
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from fedunlearn.core.limits import MAX_IDS
from fedunlearn.methods.table import RequestOptions
from fedunlearn.storage.store import client_source

Guarantee = Literal["none", "suppressed", "approximate", "exact"]
"""The guarantees, from weakest to strongest. The methods that are there for comparison give `none`."""
Action = Literal["forget", "restore", "follow-up", "commit"]
Outcome = Literal["void", "covered", "unchecked", "never-trained-on"]
"""A `void` request changed nothing and is not in force. Earlier erasures had left a `covered` one nothing to do. An
`unchecked` one was answered with no client online, and is owed a follow-up. The last is for rows or people that no
round has used."""
ERASING = ("approximate", "exact")
FORMAT_1_OUTCOMES = (("void", "void"), ("follow_up", "unchecked"))
Id = Annotated[str, Field(min_length=1, max_length=256)]
Ids = Annotated[
    tuple[Id, ...],
    Field(min_length=1, max_length=MAX_IDS),
    AfterValidator(lambda ids: tuple(sorted(set(ids)))),
]


class Target(BaseModel):
    """Clients, rows of one client, people, a class, or transfer rows. A request has keyed hashes for their ids."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        populate_by_name=True,
        serialize_by_alias=True,
    )

    clients: Ids | None = None
    samples: Ids | None = None
    subjects: Ids | None = None
    label: Id | None = Field(None, alias="class")
    transfer_rows: Ids | None = None

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if sum(part is not None for part in (self.clients, self.subjects, self.label, self.transfer_rows)) != 1:
            raise ValueError("name one thing to forget: clients, subjects, a class, or transfer rows")
        if self.samples and len(self.clients or ()) != 1:
            raise ValueError("samples belong to exactly one client")
        return self

    @model_serializer(mode="wrap")
    def _only_what_was_named(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return {name: value for name, value in serialize(self).items() if value is not None}

    @property
    def whole_clients(self) -> tuple[str, ...]:
        return () if self.samples else self.clients or ()

    @property
    def client_rows(self) -> tuple[str, ...]:
        """The record ids or the subjects, where it is only a part of what clients have."""
        return self.samples or self.subjects or ()

    @property
    def items(self) -> frozenset[tuple[str, ...]]:
        """The target's smallest parts, by which two targets are compared."""
        return frozenset(
            [("client", client) for client in self.whole_clients]
            + [("row", client, row) for client in self.clients or () for row in self.samples or ()]
            + [("subject", subject) for subject in self.subjects or ()]
            + [("class", label) for label in [self.label] if label]
            + [("transfer", row) for row in self.transfer_rows or ()]
        )

    def less(self, others: Iterable[Target]) -> frozenset[tuple[str, ...]]:
        """Find those of its parts that none of the others covers."""
        left = self.items
        for other in others:
            left = frozenset(i for i in left - other.items if not (i[0] == "row" and i[1] in other.whole_clients))
        return left

    @property
    def sources(self) -> list[str]:
        """The names under which stored artefacts cite it."""
        whole = hashlib.sha256(self.model_dump_json().encode()).hexdigest()
        return [client_source(client) for client in self.whole_clients] or [f"target/{whole}"]

    def __str__(self) -> str:
        names = ", ".join(f'"{client}"' for client in self.clients or ())
        if self.samples:
            return f"{len(self.samples)} rows of client {names}"
        if self.subjects:
            return "1 person" if len(self.subjects) == 1 else f"{len(self.subjects):,} people"
        if self.clients:
            return f"client{'s' * (len(self.clients) > 1)} {names}"
        return f'class "{self.label}"' if self.label else f"{len(self.transfer_rows or ())} transfer rows"


class Holding(BaseModel, frozen=True):
    """What one client has, or once had, of some rows or people."""

    rows: int
    trained_rows: int = 0
    """Those that were neither held out for testing nor added after its last round."""
    first_round: int | None = None
    last_round: int | None = None


class Found(BaseModel, frozen=True):
    """Where some rows or people are."""

    clients: dict[str, Holding] = {}
    transfer_rows: int = 0
    """Their rows in the server's own transfer set."""
    nowhere: tuple[str, ...] = ()
    """The subjects that nobody who was asked has any row about."""

    @property
    def rounds(self) -> dict[str, range]:
        """The rounds in which each client may have trained on them, for the clients that ever did."""
        spans = {client: (own.first_round, own.last_round) for client, own in self.clients.items()}
        return {client: range(first, last + 1) for client, (first, last) in spans.items() if first and last}

    @property
    def first_round_trained(self) -> int | None:
        return 1 if self.transfer_rows else min((rounds.start for rounds in self.rounds.values()), default=None)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Request(RequestOptions, frozen=True):
    """A request in any state. Once `done` or `failed` it is a signed receipt, and never changes."""

    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    state: Literal["queued", "running", "done", "failed", "dry-run"] = "queued"
    action: Action = "forget"
    refers_to: str | None = None
    """The earlier request that a restore, follow-up or commit concerns."""
    run: str = ""
    target: Target
    reference: str | None = None
    """The operator's own ticket for it."""
    found: Found | None = None
    """Where the rows or people are, once clients have said so."""
    method: str | None = None
    by_default: bool = False
    """Whether the method was left to FedUnlearn."""
    hold: bool | None = None
    asked_by: str = ""
    asked_at: str = Field(default_factory=now)
    guarantee: Guarantee | None = None
    """What the method promises until the request is done, and then what was achieved."""
    round: int | None = None
    """How many rounds the run had completed when the request was applied."""
    first_round: int | None = None
    """The first round that had learnt from the target, if any had."""
    version: int | None = None
    """The number of the resulting model in the run's history."""
    model_before: str | None = None
    model_after: str | None = None
    """Set in the transaction that publishes the result, so a request that has it is never applied again."""
    seconds: float | None = None
    client_rounds: int | None = None
    """The clients' work in whole rounds, rounded up."""
    client_work: float | None = None
    """The rows that clients trained on for it, as a share of those that retraining takes."""
    outcome: Outcome | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    """The method's report. It is for readers, and nothing is decided by it."""
    qualifications: tuple[str, ...] | None = None
    """Whatever limits the guarantee, in plain sentences."""
    computed_on: tuple[str, ...] | None = None
    """The kinds of processor and the versions of torch that the served model was computed with."""
    settings_sha256: str | None = None
    error: str | None = None
    waits_for: str | None = None
    """Why it was tried and is still queued. It is tried again when clients return."""
    finished_at: str | None = None
    previous: str | None = None
    signature: str | None = None

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        """Read the outcome of a format 1 receipt, which has it among its details."""
        if "outcome" not in self.model_fields_set:
            vars(self)["outcome"] = next((value for key, value in FORMAT_1_OUTCOMES if key in self.details), None)
        return self

    @model_serializer(mode="wrap")
    def _as_it_was_signed(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Leave out of a receipt the fields that did not exist when it was signed."""
        return {name: v for name, v in serialize(self).items() if not self.signature or name in self.model_fields_set}

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed")

    def but(self, **changes: object) -> Request:
        return self.model_copy(update=changes)

    def related(self, action: Action, asked_by: str) -> Request:
        """Make a new request that concerns this one."""
        shared = {"run": self.run, "target": self.target, "method": self.method, "hold": self.hold}
        return Request(action=action, refers_to=self.id, asked_by=asked_by, reference=self.reference, **shared)

    @property
    def holders(self) -> tuple[str, ...]:
        """The clients that the target is, or that are known to have rows of it."""
        return self.target.clients or (tuple(self.found.clients) if self.found else ())

    @property
    def target_rounds(self) -> dict[str, range]:
        """The rounds in which each client's work may hold the target. Until its rows are found, that is all of them."""
        return self.found.rounds if self.found else dict.fromkeys(self.holders, range(1, sys.maxsize))

    @property
    def answered(self) -> bool:
        """Whether a caller has nothing more to wait for now."""
        return self.finished or self.waits_for is not None

    @property
    def reversible(self) -> bool:
        return bool(self.hold) or self.guarantee == "suppressed"

    @property
    def erases_disk(self) -> bool:
        if self.error or self.guarantee not in ERASING:
            return False
        return self.action == ("commit" if self.hold else "forget")
