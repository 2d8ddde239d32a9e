"""Tell which of the batches since the last step are in the gradient, and which the loop threw away.

A loop that skips a step does not say so: `GradScaler` just does not call the optimiser. What shows is a
backward pass that never came, or one that found the gradient cleared.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedunlearn.online.batches import Batch, Fate
from fedunlearn.online.fidelity import FAITHFUL, USABLE
from fedunlearn.online.ranks import Ranks

Fates = tuple[Batch, ...]
"""One account of what became of each batch."""


@dataclass
class Pending:
    """A registered batch, and what has been seen of it since."""

    batch: Batch
    weighted: bool
    differentiated: bool = False
    fresh_gradient: bool = False
    """Its backward pass found no gradient to add to."""


def as_seen(pending: Sequence[Pending]) -> Fates:
    last = max((i for i, item in enumerate(pending) if item.fresh_gradient), default=0)
    batches, start = [], 0
    for i, item in enumerate(pending):
        start = i if item.fresh_gradient else start
        fate: Fate = "unused" if not item.differentiated else "lost" if i < last else "counted"
        batches.append(replace(item.batch, fate=fate, attempt=start if item.differentiated else i))
    return tuple(batches)


def abandoned(pending: Sequence[Pending], fate: Fate) -> Fates:
    """Give `fate` to the batches of a step that will not be taken."""
    seen = as_seen(pending)
    return _weighted(pending, [replace(b, fate=fate) if b.counts or b is seen[-1] else b for b in seen])


class FateResolver:
    """Decides what became of each batch of a step. Where one seems to be missing, the gradient itself decides.

    Appearances deceive if the loop sums several losses for one backward pass, or if FSDP hides its passes.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._misleading: dict[tuple[tuple[bool, bool], ...], bool] = {}
        """Whether a pattern deceives. It is kept unless a skip was found, so that no loop pays at every step."""

    def resolve(self, pending: Sequence[Pending], mismatch: Callable[[Fates], float | None]) -> Fates:
        if len(pending) == 1 and self._ranks.size == 1:  # most steps, which must stay cheap
            return (pending[0].batch,)
        candidates = _candidates(pending)
        first = next(candidates)
        pattern = tuple((item.differentiated, item.fresh_gradient) for item in pending)
        plain = len(pending) == 1 or all(batch.counts for batch in as_seen(pending))
        if not self._ranks.any(not plain and pattern not in self._misleading):
            return next(candidates) if self._misleading.get(pattern) else first
        options, found = [first, *candidates], []
        for i in range(max(self._ranks.gather(len(options)))):
            if (distance := mismatch(options[i % len(options)])) is None:
                return first
            found.append(distance)
            if distance <= FAITHFUL:
                break
        best = found.index(min(found)) % len(options) if min(found) <= USABLE else 0
        if min(found) > USABLE or all(batch.counts for batch in options[best]):
            self._misleading[pattern] = best > 0
        return options[best]


def _candidates(pending: Sequence[Pending]) -> Iterator[Fates]:
    """Yield the batches' possible fates: the likeliest first, and then the one in which every batch counts."""
    seen, batches = as_seen(pending), [item.batch for item in pending]
    counted = sum(batch.counts for batch in seen)
    yield _weighted(pending, seen if counted else batches)
    yield _weighted(pending, batches)
    # A loop that passes over one micro-batch still divides the others by the full number.
    for parts in range(counted + 1, len(batches) + 1) if counted else ():
        yield _weighted(pending, seen, parts)
    for cut in reversed(range(1, len(batches))):
        yield _weighted(pending, [replace(b, fate="lost", attempt=i) if i < cut else b for i, b in enumerate(batches)])


def _weighted(pending: Sequence[Pending], batches: Sequence[Batch], parts: int = 0) -> Fates:
    skipped = Counter(batch.attempt for batch in batches if not batch.counts)
    parts = parts or len(batches) - skipped.total()
    return tuple(
        batch if item.weighted else replace(batch, weight=1 / (parts if batch.counts else skipped[batch.attempt]))
        for item, batch in zip(pending, batches, strict=True)
    )
