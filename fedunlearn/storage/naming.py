"""From the ids that a caller gives to the names that a run stores and sends, and back for that caller's messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fedunlearn.core import keyed_ids
from fedunlearn.core.schema import plain
from fedunlearn.errors import NotFound, Refused
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Target


@contextmanager
def stored(folder: RunFolder, target: Target) -> Iterator[Target]:
    """Yield a caller's target as the run names it. A refusal in the block gets the caller's own ids back."""
    names = stored_names(folder, target)
    parts = {part: ids for part in ("samples", "subjects", "transfer_rows") if (ids := getattr(target, part))}
    try:
        yield target.model_copy(update={part: tuple(sorted(set(names.values()))) for part in parts})
    except Refused as error:
        raise type(error)(in_callers_words(str(error), names)) from None


def stored_names(folder: RunFolder, target: Target) -> dict[str, str]:
    """Give the stored name of each record id or subject in a target: its keyed hash, which a caller may also give."""
    if target.subjects:
        heading = plain(folder.settings.data.subject_column or "")  # a list of people is often saved with one
        people = tuple(name for name in target.subjects if plain(name) != heading) or target.subjects
        return dict(zip(people, _subjects(folder, people), strict=True))
    if not (ids := target.samples or target.transfer_rows):
        return {}
    # Receipts from before ids were hashed never change, so the rows that they name keep those names.
    requests = (r.target for r in folder.requests.all() if r.target.clients == target.clients)
    in_clear = {name for earlier in requests for name in earlier.samples or earlier.transfer_rows or ()}
    hashes = keyed_ids.hashed(ids, "record", folder.id_key())
    return {name: name if name in in_clear else digest for name, digest in zip(ids, hashes, strict=True)}


def in_callers_words(message: str, names: Mapping[str, str]) -> str:
    """Put a caller's own ids back into a message that is for that caller alone."""
    given = {stored: name for name, stored in names.items()}
    return keyed_ids.HASH.sub(lambda match: given.get(match[0], match[0]), message)


def _subjects(folder: RunFolder, ids: tuple[str, ...]) -> list[str]:
    data = folder.settings.data
    if not data.subject_column:
        raise Refused(
            "this run does not know who its rows are about, as it was started without data.subject-column. "
            "Name the rows at each client with --client and --samples."
        )
    known = {subject for request in folder.requests.all() for subject in request.target.subjects or ()}
    if unknown := [name for name in ids if keyed_ids.is_hash(name, "subject") and name not in known]:
        raise NotFound(f"{unknown[0]} is in no request of this run, and another run's hashes mean nobody here.")
    if not all(spelt := list(map(data.spelling, ids))):
        raise Refused("a subject's id is blank.")
    return keyed_ids.hashed(spelt, "subject", folder.id_key())
