"""Telling which row of a file, as it is now, is which of the rows that a client knew.

It never guesses where a forgotten row is at stake: it says that there is a doubt.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.seeding import Keys
from fedunlearn.data.digests import Digests, alike
from fedunlearn.data.row_record import Index, Mask, Record


@dataclass(frozen=True)
class Match:
    rows: Index
    """For each row of the file, the known row that it is, or -1 for a new one."""
    doubt: bool = False
    """Whether a row that seems new could be a forgotten one that was edited."""


@dataclass(frozen=True)
class Subjects:
    """Who the rows are about, where the file says so."""

    found: Keys
    known: Keys
    forgotten: Mask
    """The known rows that a request named by their subject."""

    def are_unchanged(self, rows: Index, there: Mask) -> bool:
        """Say whether most people still have the ids that they had, given the rows that are matched so far."""
        same = self.known[rows[rows >= 0]] == self.found[rows >= 0]
        staying = np.isin(self.known[there & ~self.forgotten], self.found)
        return bool(2 * same.sum() >= len(same) and 2 * staying.sum() > len(staying))


def match(
    known: Record, found: Digests, by_id: Index | None, forgotten: Mask, omitted: Mask, subjects: Subjects | None = None
) -> Match:
    """Match rows by contents before ids and places, as a file can be sorted, renumbered or have its ids respelt.

    `by_id` is the known row that each record id names, or -1; it is None where the file has no ids. `forgotten` marks
    the known rows that a request named, and `omitted` adds those of an erased class. No sketch is kept of either.
    """
    rows = np.full(len(found.whole), -1)
    if not len(known):
        return Match(rows)
    if by_id is not None:
        same = (by_id >= 0) & (known.fingerprints[by_id] == found.whole)
        _take(rows, np.flatnonzero(same), by_id[same])
    people = [(seeding.mix(subjects.known), seeding.mix(subjects.found))] if subjects else []
    for theirs, ours in (*people, (np.zeros(1, np.uint64),) * 2):  # two people's rows may say the same
        for contents in (known.fingerprints, known.first_fingerprints):
            _by_contents(rows, known, contents ^ theirs, found.whole ^ ours, omitted)
    if (rows >= 0).all():
        return Match(rows)
    if subjects and subjects.are_unchanged(rows, known.places >= 0):
        forgotten = forgotten & ~subjects.forgotten  # such a row, however it was edited, is known by its subject
    else:
        subjects = None
    if by_id is None:
        return _by_place(rows, known, found, forgotten, omitted, subjects)
    return _by_id(rows, known, by_id, forgotten, omitted)


def unmatched(rows: Index, count: int) -> Mask:
    """Mark which of `count` known rows are not in the file."""
    left = np.ones(count, bool)
    left[rows[rows >= 0]] = False
    return left


def _by_contents(rows: Index, known: Record, contents: Keys, found: Keys, omitted: Mask) -> None:
    """Pair equal rows in their order. Where fewer are left, those that should have gone are taken to have."""
    new, old = np.flatnonzero(rows < 0), np.flatnonzero(unmatched(rows, len(contents)))
    spare = omitted | (known.places < 0)
    old = old[np.lexsort((known.places[old], spare[old]))]
    old = old[_pair(found[new], contents[old])[1]]
    old = old[np.lexsort((old, known.places[old]))]
    ours, theirs = _pair(found[new], contents[old])
    rows[new[ours]] = old[theirs]


def _by_id(rows: Index, known: Record, by_id: Index, forgotten: Mask, omitted: Mask) -> Match:
    left = unmatched(rows, len(known.places))
    edited = np.flatnonzero((rows < 0) & (by_id >= 0) & left[by_id])
    _take(rows, edited, by_id[edited])
    left, there = unmatched(rows, len(known.places)), known.places >= 0
    lost, retained = (left & there & ~omitted).sum(), (there & ~omitted).sum()
    respelt = ((rows >= 0) & (by_id != rows)).any()
    # Where other rows have lost their ids, a forgotten one that was also edited would seem new.
    at_stake = left & forgotten & ((there & (lost > 0)) | (2 * lost > retained) | respelt)
    return Match(rows, bool((rows < 0).any() and at_stake.any()))


def _by_place(
    rows: Index, known: Record, found: Digests, forgotten: Mask, omitted: Mask, subjects: Subjects | None
) -> Match:
    """Pair edited rows by their places between unchanged rows, counted with the forgotten ones or without."""
    there, anchored = known.places >= 0, (rows >= 0) & (known.places[rows] >= 0)
    anchors = known.places[rows[anchored]]
    in_order, last = bool((np.diff(anchors) > 0).all()), len(anchors)
    gaps, known_gaps = np.cumsum(anchored), np.searchsorted(anchors, known.places)
    edits = False
    for candidates in (there, there & ~omitted) if in_order else ():
        new, old = np.flatnonzero(rows < 0), np.flatnonzero(unmatched(rows, len(there)) & candidates)
        old = old[np.argsort(known.places[old])]
        surplus = np.bincount(gaps[new], minlength=last + 1) - np.bincount(known_gaps[old], minlength=last + 1)
        fits = surplus == 0
        fits[last] = surplus[last] >= 0  # rows are added at the end
        ours, theirs = _pair(gaps[new].astype(np.uint64), known_gaps[old].astype(np.uint64))
        new, old = new[ours], old[theirs]
        checked = ~omitted[old]
        fits[gaps[new[checked & ~alike(found.sketches[new], known.sketches[old], found.parts)]]] = False
        if subjects:
            fits[gaps[new[subjects.found[new] != subjects.known[old]]]] = False
        paired = fits[gaps[new]]
        edits |= bool((paired & checked).any())
        ending = new[paired & checked & (gaps[new] == last)]
        if surplus[last] or not len(ending):  # a forgotten row at the very end may as well have given way to a new one
            paired &= (gaps[new] < last) | (new <= ending.max(initial=-1))
        rows[new[paired]] = old[paired]
    unknown, left = rows < 0, unmatched(rows, len(there))
    if not unknown.any() or not (left & forgotten).any():
        return Match(rows)
    vanished, lost = (left & there & forgotten).any(), (left & there & ~omitted).any()
    at_the_end = in_order and (gaps[unknown] == last).all() and not (left & there & (known_gaps == last)).any()
    # A backup brings a deleted row back after the row that it used to follow.
    follows = np.maximum.accumulate(np.where(left, -1, np.arange(len(left))))[left & forgotten]
    starts = np.flatnonzero(unknown & ~np.append(False, unknown[:-1]))
    returned = np.isin(np.append(-1, rows)[starts], follows).any()
    return Match(rows, bool((edits and vanished) if at_the_end else (edits or vanished or lost or returned)))


def _take(rows: Index, new: NDArray[np.intp], old: Index) -> None:
    """Pair `new` rows with `old` ones, each at most once: a known row that has had two ids is still one row."""
    old, first = np.unique(old, return_index=True)
    rows[new[first]] = old


def _pair(ours: Keys, theirs: Keys) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Find the positions at which the k-th of each value in one meets the k-th of that value in the other.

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
