"""Find the ids of some requests in the log, and say what is left of each step without them."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from fedunlearn.errors import NotFound, Refused
from fedunlearn.online.batches import Batch, Id
from fedunlearn.online.log import Entry, StepLog
from fedunlearn.online.ranks import Ranks


@dataclass(frozen=True)
class Removal:
    batches: Set[Id]
    samples: Set[Id]
    with_their_batches: Set[Id]
    steps: tuple[int, ...] = ()
    altered: Set[int] = frozenset()
    """Those of `steps` whose gradient loses something. The others lose only batches that were skipped."""
    emptied: Set[int] = frozenset()
    """Steps with no batch left on any rank. They are skipped, as a loop without them would."""
    refeed: tuple[Id, ...] = ()

    def touches(self, batch: Batch) -> bool:
        return batch.id in self.batches or not self.samples.isdisjoint(batch.sample_ids)

    def drops(self, batch: Batch) -> bool:
        rows = set(batch.sample_ids)
        emptied = bool(rows) and rows <= self.samples
        return batch.id in self.batches or emptied or not rows.isdisjoint(self.with_their_batches)

    def kept(self, entry: Entry) -> Entry:
        batches = tuple(batch.without(self.samples) for batch in entry.batches if not self.drops(batch))
        return replace(entry, batches=batches, gradient=None if entry.step in self.emptied else entry.gradient)


def check_in_window(removal: Removal, log: StepLog, pending: Iterable[Batch], ranks: Ranks, grace: int = 0) -> None:
    """Refuse an id that was never trained on, or that was first trained on before the window."""
    uses = log.uses() + [(log.step, batch) for batch in pending]
    first: dict[tuple[str, Id], int] = {}
    for step, batch in reversed(uses):
        first |= {("batch", i): step for i in removal.batches & {batch.id}}
        first |= {("sample", i): step for i in removal.samples & set(batch.sample_ids)}
    first |= {("batch", i): log.expired_batches[i] for i in removal.batches & log.expired_batches.keys()}
    first |= {("sample", i): log.expired_samples[i] for i in removal.samples & log.expired_samples.keys()}
    found = ranks.gather(first)
    for kind, ids in (("batch", removal.batches), ("sample", removal.samples)):
        for i in in_order(ids):
            steps = [table[kind, i] for table in found if (kind, i) in table]
            if not steps:
                raise NotFound(
                    f"No logged step used {kind} {i!r}. Name it as it was given to `register_step`: "
                    "7 and '7' are different ids."
                )
            if (needed := log.step - min(steps)) > log.window + grace:
                raise Refused(
                    f"The {kind} {i!r} was used at step {min(steps)}, outside the log. Deleting it now needs "
                    f"window={needed}, not {log.window}. Retrain from a checkpoint made before that step."
                )


def locate(removal: Removal, log: StepLog, ranks: Ranks) -> Removal:
    """Fill in the steps, which are the same on every rank."""
    touched = ranks.union({(step, batch.counts) for step, batch in log.uses() if removal.touches(batch)})
    steps, altered = {step for step, _ in touched}, {step for step, counts in touched if counts}
    hit = [(step, batch) for step, batch in log.uses() if step in steps]
    left = [(step, b.data is not None) for step, b in hit if step in altered and b.counts and not removal.drops(b)]
    left = [item for items in ranks.gather(left) for item in items]
    if lacking := [step for step, kept in left if not kept]:
        raise Refused(
            f"Deleting part of step {lacking[0]} needs the rest of its data, which was not kept. Name all of "
            "that step's batches, or pass `whole_batches=True`."
        )
    dropped = {sample for _, batch in hit if removal.drops(batch) for sample in batch.sample_ids}
    return replace(
        removal,
        steps=tuple(sorted(steps)),
        altered=altered,
        emptied=altered - {step for step, _ in left},
        refeed=in_order(ranks.union(dropped - removal.samples)),
    )


def in_order(ids: Iterable[Id]) -> tuple[Id, ...]:
    return tuple(sorted(ids, key=lambda i: (isinstance(i, str), i)))
