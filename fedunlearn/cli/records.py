"""The commands that answer a privacy officer's questions: `locate`, `history` and `certificate`."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedunlearn.cli.options import (
    ClassLabel,
    Clients,
    Json,
    RequestId,
    RunOrUrl,
    Samples,
    Subjects,
    SubjectsFile,
    is_url,
    open_federation,
    people,
)
from fedunlearn.cli.receipt import show_found

if TYPE_CHECKING:
    from fedunlearn.storage.history import JudgedVersion

INCOMPLETE = "note     This run is older than its history, so its early versions and their copies are not all listed."


def locate(
    run: RunOrUrl,
    subject: Subjects = None,
    subjects: SubjectsFile = None,
    client: Clients = None,
    samples: Samples = None,
    label: ClassLabel = None,
    json: Json = False,
) -> None:
    """Show which clients have a person, and which versions of the model learnt from them. Nothing is changed."""
    from fedunlearn.settings.record_ids import read_ids

    rows, subject = read_ids(samples) if samples else None, people(subject, subjects)
    with redirect_stdout(sys.stderr):  # users' Datasets may print
        found = open_federation(run).locate(client or None, samples=rows, subject=subject, label=label)
    if json:
        print(found.model_dump_json())
        return
    print(f"{len(found.versions):,} version(s) of the model learnt from {found.target}.")
    show_found(found)
    if found.nowhere:
        print(f"nowhere  No client that answered has any row about {len(found.nowhere):,} of those named.")
    for name, reason in found.unanswered.items():
        print(f'unknown  "{name}" did not say what it has: {reason}')
    if found.requests:
        print("requests", ", ".join(found.requests))
    _show_versions(found.versions, found.complete)


def history(run: RunOrUrl, json: Json = False) -> None:
    """Show every model that was served, exported or downloaded, and whether it must be withdrawn."""
    from fedunlearn.storage import history as stored
    from fedunlearn.storage.folder import RunFolder

    # A folder is read directly, which spares the import of torch.
    found = open_federation(run).history() if is_url(run) else stored.read(RunFolder(run))
    if json:
        print(found.model_dump_json())
    else:
        _show_versions(found.versions, found.complete)


def certificate(
    run: RunOrUrl,
    request_id: RequestId,
    out: Annotated[Path, Option(metavar="FILE", help="The .html file to write.")],
) -> None:
    """Write one signed, printable page that says in plain words what a request did."""
    open_federation(run).certificate(request_id, out)
    print(f"Wrote {out}.")


def _show_versions(versions: Sequence[JudgedVersion], complete: bool) -> None:
    """Print a line for each version that stands out, and one for each stretch of ordinary ones between them."""

    def kind(version: JudgedVersion) -> object:
        return version.number if version.copies or version.made_by or version.served else version.withdraw_for

    for _, group in itertools.groupby(versions, kind):
        first, *others = group
        last = others[-1] if others else first
        what = f"{first.number} to {last.number}, of rounds {first.round} to {last.round}"
        facts = [what if others else f"{first.number}, of round {first.round}: {first.model_sha256[:12]}"]
        facts += [f"made by request {', '.join(first.made_by)}"] * bool(first.made_by) + ["served now"] * first.served
        facts += [f"WITHDRAW, for request {_some(first.withdraw_for)}"] * first.withdraw
        print("version ", "; ".join(facts))
        for copy in first.copies:
            print(f"  copy   {copy.kind}ed at {copy.at[:19]} UTC by {copy.by}" + f" to {copy.place}" * bool(copy.place))
    if not complete:
        print(INCOMPLETE)


def _some(requests: Sequence[str]) -> str:
    return ", ".join(requests[:3]) + f" and {len(requests) - 3} more" * (len(requests) > 3)
