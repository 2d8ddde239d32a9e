"""What limits a receipt's guarantee, whichever method gave it, in sentences that a stranger can read."""

from collections.abc import Collection, Iterator, Sequence

from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Guarantee, Request

SCHEMA_UNKNOWN = (
    "The schema could not be agreed again, so the class list and the scaling of inputs may still owe something to the "
    "target. `--method retrain` removes that."
)
INPUTS_STAY = (
    "The scaling or shape of the model's inputs or targets was agreed with the erased data, and would be another "
    "without it. It stays until `--method retrain`."
)
OUTPUTS_STAY = (
    "The model keeps an output for each label that only the erased data had, without its name. It stays until "
    "`--method retrain`."
)
ROW_HASHES = (
    "The client keeps an encrypted hash of each erased row, by which it leaves that row out however its file changes."
)
UNRECORDED = (
    "Nothing of the target went in, but the processor and the version of torch were not recorded for part of the "
    "model. Training on others may give other bytes."
)
ONLY_THESE_ROWS = (
    "This names rows, not people. Other rows about the same people, at this client or another, stay in the model. "
    "`--subject` forgets a person everywhere."
)
EARLIER_ERASURE = (
    "Nothing of the target went in, but an earlier erasure was approximate, so the model does not have the bytes of a "
    "fresh run."
)
OTHER_FILES = "The run folder holds {} file(s) that FedUnlearn did not put there. They were left alone."


def of_erasure(folder: RunFolder, batch: Sequence[Request], guarantee: Guarantee, found: Conditions) -> Iterator[str]:
    """List an erasure's limits. `found` has the served model's conditions, with the machines of the one before."""
    exclusions, target = folder.exclusions(), batch[0].target
    if guarantee == "exact" and not found.recorded:
        yield UNRECORDED
    elif guarantee == "exact" and len(found.machines) > 1:
        yield (
            "Nothing of the target went in, but this run has been computed on more than one kind of processor or "
            f"version of torch ({'; '.join(sorted(found.machines))}). Training on any one of them may give other bytes."
        )
    if absent := found.absent & exclusions.retained:
        yield f"Some of training went on without {names(absent)}, who had been picked for it but did not answer."
    for client, rows in sorted(found.changed.items()):
        yield f'Client "{client}" worked with its file as it is now, in which {rows} of its rows are edited or missing.'
    ours = {request.id for request in batch}
    if owed := [r.id for r in exclusions.so_far.erasures if r.state != "done" and r.id not in ours]:
        yield f"What request {', '.join(owed)} names was barred from this work too, but is not yet erased."
    if (
        target.client_rows
        and any(r.holders for r in batch)
        and not (folder.config.data.source_sha256 or folder.manifest.wrapped)
    ):
        yield ROW_HASHES
    if target.label and folder.config.data.positions([target.label]):
        yield f'The class "{target.label}" keeps its name and its output in the model, which nothing has trained.'


def of_search(folder: RunFolder, request: Request) -> Iterator[str]:
    """List the limits that come from where a request's rows were looked for, and found."""
    assert request.found
    exclusions, subjects, nowhere = folder.exclusions(), request.target.subjects or (), len(request.found.nowhere)
    if not subjects and folder.settings.data.subject_column:
        yield ONLY_THESE_ROWS
    if nowhere:
        who = "this person" if len(subjects) == 1 else f"{nowhere:,} of these {len(subjects):,} people"
        yield f"No client that was asked has any row about {who}. If one should have, check how the id is spelt."
    out = (client for client, state in exclusions.states.items() if state in ("forgotten", "barred"))
    if subjects and (unasked := set(out).difference(exclusions.retained)):
        yield (
            f"Nothing was asked of {names(unasked)}, which another request has taken out. Any rows there go with "
            "that request, and its receipt says how."
        )


def names(clients: Collection[str]) -> str:
    """Name up to ten clients, for use in a sentence.

    >>> names(["b", "a"]), names(list("abcdefghijkl"))[-20:]
    ('clients "a", "b"', ' "i", "j" and 2 more')
    """
    shown, more = ", ".join(f'"{client}"' for client in sorted(clients)[:10]), len(clients) - 10
    return f"client{'s' * (len(clients) > 1)} {shown}" + f" and {more} more" * (more > 0)
