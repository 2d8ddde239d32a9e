"""Telling which row of a file, as it is now, is which of the rows that a client knew.

It never guesses where a forgotten row is at stake: it says that there is a doubt.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.seeding import Keys
from fedunlearn.data.digests import alike

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Known:
    """The rows that the client has seen, each with its contents as they last were and as they first were."""

    latest: Keys
    first: Keys
    sketches: Keys
    places: Index
    """In the file when it was last seen, or -1 for a row that had left it."""
    forgotten: Mask
    """Named by a request."""
    omitted: Mask
    """Those, and the rows of an erased class. No sketch is kept of any of them."""


@dataclass(frozen=True)
class Found:
    """The rows of the file."""

    contents: Keys
    sketches: Keys
    parts: int
    by_id: Index | None
    """The known row that each one's record id names, or -1. None where the file has no ids."""


@dataclass(frozen=True)
class Match:
    rows: Index
    """For each row of the file, the known row that it is, or -1 for a new one."""
    doubt: bool = False
    """Whether a row that seems new could be a forgotten one that was edited."""


def match(known: Known, found: Found) -> Match:
    """Contents come before ids and places, as a file can be sorted, renumbered or have its ids respelt."""
    rows = np.full(len(found.contents), -1)
    if found.by_id is not None:
        same = (found.by_id >= 0) & (known.latest[found.by_id] == found.contents)
        _take(rows, np.flatnonzero(same), found.by_id[same])
    for contents in (known.latest, known.first):
        _by_contents(rows, known, contents, found)
    if (rows >= 0).all():
        return Match(rows)
    return _by_place(rows, known, found) if found.by_id is None else _by_id(rows, known, found.by_id)


def unmatched(rows: Index, count: int) -> Mask:
    """Which of `count` known rows are not in the file."""
    left = np.ones(count, bool)
    left[rows[rows >= 0]] = False
    return left


def _by_contents(rows: Index, known: Known, contents: Keys, found: Found) -> None:
    """Equal rows pair in their order. Where fewer are left, those that should have gone are taken to have."""
    new, old = np.flatnonzero(rows < 0), np.flatnonzero(unmatched(rows, len(contents)))
    spare = known.omitted | (known.places < 0)
    old = old[np.lexsort((known.places[old], spare[old]))]
    old = old[_pair(found.contents[new], contents[old])[1]]
    old = old[np.lexsort((old, known.places[old]))]
    ours, theirs = _pair(found.contents[new], contents[old])
    rows[new[ours]] = old[theirs]


def _by_id(rows: Index, known: Known, by_id: Index) -> Match:
    left = unmatched(rows, len(known.places))
    edited = np.flatnonzero((rows < 0) & (by_id >= 0) & left[by_id])
    _take(rows, edited, by_id[edited])
    left, there = unmatched(rows, len(known.places)), known.places >= 0
    lost, retained = (left & there & ~known.omitted).sum(), (there & ~known.omitted).sum()
    respelt = ((rows >= 0) & (by_id != rows)).any()
    # Where other rows have lost their ids, a forgotten one that was also edited would seem new.
    at_stake = left & known.forgotten & ((there & (lost > 0)) | (2 * lost > retained) | respelt)
    return Match(rows, bool((rows < 0).any() and at_stake.any()))


def _by_place(rows: Index, known: Known, found: Found) -> Match:
    """Between two unchanged rows, edited rows stand where they stood, with the forgotten ones or without."""
    there, anchored = known.places >= 0, (rows >= 0) & (known.places[rows] >= 0)
    anchors = known.places[rows[anchored]]
    in_order, last = bool((np.diff(anchors) > 0).all()), len(anchors)
    gaps, known_gaps = np.cumsum(anchored), np.searchsorted(anchors, known.places)
    edits = False
    for candidates in (there, there & ~known.omitted) if in_order else ():
        new, old = np.flatnonzero(rows < 0), np.flatnonzero(unmatched(rows, len(there)) & candidates)
        old = old[np.argsort(known.places[old])]
        surplus = np.bincount(gaps[new], minlength=last + 1) - np.bincount(known_gaps[old], minlength=last + 1)
        fits = surplus == 0
        fits[last] = surplus[last] >= 0  # rows are added at the end
        ours, theirs = _pair(gaps[new].astype(np.uint64), known_gaps[old].astype(np.uint64))
        new, old = new[ours], old[theirs]
        checked = ~known.omitted[old]
        fits[gaps[new[checked & ~alike(found.sketches[new], known.sketches[old], found.parts)]]] = False
        paired = fits[gaps[new]]
        edits |= bool((paired & checked).any())
        ending = new[paired & checked & (gaps[new] == last)]
        if surplus[last] or not len(ending):  # a forgotten row at the very end may as well have given way to a new one
            paired &= (gaps[new] < last) | (new <= ending.max(initial=-1))
        rows[new[paired]] = old[paired]
    unknown, left = rows < 0, unmatched(rows, len(there))
    if not unknown.any() or not (left & known.forgotten).any():
        return Match(rows)
    vanished, lost = (left & there & known.forgotten).any(), (left & there & ~known.omitted).any()
    at_the_end = in_order and (gaps[unknown] == last).all() and not (left & there & (known_gaps == last)).any()
    # A backup brings a deleted row back after the row that it used to follow.
    follows = np.maximum.accumulate(np.where(left, -1, np.arange(len(left))))[left & known.forgotten]
    starts = np.flatnonzero(unknown & ~np.append(False, unknown[:-1]))
    returned = np.isin(np.append(-1, rows)[starts], follows).any()
    return Match(rows, bool((edits and vanished) if at_the_end else (edits or vanished or lost or returned)))


def _take(rows: Index, new: NDArray[np.intp], old: Index) -> None:
    """A known row that has had two ids is still one row."""
    old, first = np.unique(old, return_index=True)
    rows[new[first]] = old


def _pair(ours: Keys, theirs: Keys) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The positions at which the k-th of each value in one meets the k-th of that value in the other.

    >>> [sorted(part.tolist()) for part in _pair(np.uint64([7, 5, 7, 7]), np.uint64([7, 7, 9]))]
    [[0, 2], [0, 1]]
    """
    _, first, second = np.intersect1d(_counted(ours), _counted(theirs), assume_unique=True, return_indices=True)
    return first, second


def _counted(values: Keys) -> Keys:
    order = np.argsort(values, kind="stable")
    before = np.empty(len(values), np.uint64)
    before[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return seeding.mix(seeding.mix(values) + before)
