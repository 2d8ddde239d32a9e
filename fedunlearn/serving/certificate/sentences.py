"""What a certificate says, for a reader who knows nothing of machine learning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.history import ModelHistory
from fedunlearn.storage.request import Guarantee, Holding, Request

LISTED = 5
"""The most sites, copies or ids that the page names. The receipt and `history` have them all."""
PROMISES: dict[Guarantee | None, str] = {
    "exact": "The erasure is exact: none of this data went into the resulting model.",
    "approximate": (
        "The erasure is approximate: the model was corrected to be close to one that was trained without this data."
    ),
    "suppressed": "A filter in front of the model hides what it learnt from this data.",
}
NOT_PROMISED: dict[Guarantee | None, str] = {
    "exact": "The model may still give the same answers, where it learnt the same things from other data.",
    "approximate": "It is not proved that no trace of the data is left. Only training again without it gives that.",
    "suppressed": "Nothing was erased. The model's weights still hold the data, and the operator can lift the filter.",
}


def when(time: str | None) -> str:
    """Write a time in words.

    >>> when("2027-03-04T09:05:00.000+00:00")
    '4 March 2027 at 09:05 UTC'
    """
    moment = datetime.fromisoformat(time or "")
    return f"{moment.day} {moment:%B %Y at %H:%M} UTC"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - LISTED
    return separator.join(items[:LISTED]) + f"{separator}and {more:,} more" * (more > 0)


@dataclass(frozen=True)
class Account:
    """A finished request to forget, and the run as it now is."""

    request: Request
    exclusions: Exclusions
    history: ModelHistory

    @property
    def title(self) -> str:
        return "Certificate of suppression" if self.request.guarantee == "suppressed" else "Certificate of erasure"

    @property
    def asked(self) -> str:
        target = self.request.target
        if target.subjects:
            return f"{target}, at every site"
        if target.samples:
            return f"{counted(len(target.samples), 'record')} at the site {self._sites}"
        if target.clients:
            return f"All data of the site{'s' * (len(target.clients) > 1)} {self._sites}"
        if target.label:
            return f'All records of the class "{target.label}"'
        return f"{counted(len(target.transfer_rows or ()), 'record')} of the server's own training data"

    @property
    def summary(self) -> str:
        request, data = self.request, "The data that was named"
        if request.target.subjects:
            data = "This person's data" if len(request.target.subjects) == 1 else "These people's data"
        if all(own.outcome == "never-trained-on" for own in self._work):
            return f"{data} was never used for training at any site that was asked. It is barred from now on."
        if request.guarantee == "suppressed":
            return f"{data} has been hidden by a filter, but not erased from the model."
        how = "exactly" if request.guarantee == "exact" else "approximately"
        return f"{data} has been removed from the model, {how}, and is barred from further training."

    def warnings(self) -> Iterator[str]:
        related = self.exclusions.related_to(self.request)
        if related and related.action == "restore":
            yield f"This no longer holds. It was undone by request {related.id}, of {when(related.asked_at)}."
        elif self.request.hold and not (related and related.state == "done"):
            yield "This erasure is on hold. The earlier model is still stored, and the operator can go back to it."
        if self.request in self.exclusions.unchecked:
            yield "This correction was made with too few sites online, and has not yet been checked by them."

    def done(self) -> Iterator[str]:
        if self.request.outcome == "covered":
            yield f"Nothing was left to do, as request {listed([r.id for r in self._work])} had erased all of it."
        for request in self._work[:LISTED]:
            yield from _work_done(request)
        for later in self.exclusions.requests:
            if later.refers_to == self.request.id and later.state == "done" and later.action != "restore":
                what = "made final" if later.action == "commit" else "completed and checked"
                yield f"It was {what} on {when(later.finished_at)}, under receipt {later.id}."

    def promised(self) -> Iterator[str]:
        request = self.request
        yield PROMISES[request.guarantee]
        if request.target.subjects:
            yield "Every site leaves out records with this id from now on, even a site that first gets them later."
            yield "Records that carry another id, and mentions inside other people's records, were not looked for."
        elif request.target.samples:
            yield "Other records about the same people, at this site or another, were not looked for."
        if any(own.outcome != "never-trained-on" for own in self._work):
            yield NOT_PROMISED[request.guarantee]
        if notes := " ".join(request.qualifications or ()):
            yield f"The receipt, which calls a site a client and a record a row, adds this. {notes}"

    def remains(self) -> Iterator[str]:
        target, ids = self.request.target, {request.id for request in self._work}
        yield "The records themselves are not deleted by this. Whoever holds them must delete them separately."
        if versions := [version for version in self.history.versions if not ids.isdisjoint(version.withdraw_for)]:
            copies = [
                f"version {version.number}, {copy.kind}ed on {when(copy.at)} by {copy.by}"
                + f" to {copy.place}" * bool(copy.place)
                for version in versions
                for copy in version.copies
            ]
            yield (
                f"{counted(len(versions), 'earlier version')} of the model had learnt from the data. Sites receive "
                "versions during training and may have kept some, and backups of the run may hold them."
            )
            yield (
                f"These copies were handed out, and must be withdrawn: {listed(copies, '; ')}."
                if copies
                else "No export or download of those versions is on record."
            )
        if not self.history.complete:
            yield "This run is older than its list of versions, so there may be earlier copies that it does not know."
        if target.client_rows or target.transfer_rows:
            yield (
                "The operator keeps this receipt. Where it has a keyed hash in place of an id, the operator and the "
                "sites hold the key, with which they can test whether a given id is the one."
            )
        elif target.clients:
            yield "The operator keeps this receipt, and the site's name in the list of the run's members."

    @property
    def _sites(self) -> str:
        return listed([f'"{client}"' for client in self.request.target.clients or ()])

    @property
    def _work(self) -> list[Request]:
        """The requests that did the work."""
        covering = self.request.details.get("covered_by", ())
        return [request for request in self.exclusions.requests if request.id in covering] or [self.request]


def _work_done(request: Request) -> Iterator[str]:
    if found := request.found:
        places = [_holding(client, own) for client, own in found.clients.items()]
        places += [f"{counted(found.transfer_rows, 'record')} on the server"] * bool(found.transfer_rows)
        yield f"The search found {listed(places, '; ')}." if places else "The search found no records."
    if request.model_before == request.model_after:
        yield "The model did not change."
    elif request.guarantee == "suppressed":
        yield f'The filter was made by the method "{request.method}".'
    else:
        start = f", which had learnt from the data since round {request.first_round}," * bool(request.first_round)
        yield f'The model{start} was replaced after training round {request.round}, by the method "{request.method}".'
    if request.erases_disk and request.model_before != request.model_after:
        yield "The server deleted every stored model and update that had been made from the data."


def _holding(client: str, own: Holding) -> str:
    used = f"{own.trained_rows:,} used from round {own.first_round}" if own.first_round else "never used for training"
    return f'{counted(own.rows, "record")} at "{client}" ({used})'
