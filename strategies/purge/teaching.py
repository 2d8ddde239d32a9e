"""One exchange with teachers: transfer rows out, soft labels back."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch

from fedunlearn.core.failures import Failure, first_reason
from fedunlearn.methods.purge import labels
from fedunlearn.methods.purge.messages import Taught, Teach
from fedunlearn.storage.store import client_source
from fedunlearn.strategies import calls
from fedunlearn.strategies.calls import Answers, Call
from fedunlearn.strategies.purge.draft import COUNTS, Draft
from fedunlearn.strategies.purge.stored import DROPPED, LABELS, omissions
from fedunlearn.system.console import logger


def ask_teachers(
    draft: Draft, clients: Sequence[str], named_rows: Mapping[str, tuple[str, ...]] | None = None, afresh: bool = False
) -> Call[dict[str, Failure]]:
    """Prepare to ask these teachers. Usable replies go into the draft, and the others' failures come back."""
    spans = {draft.plan.taught_by(client) for client in clients}
    shards = {student: draft.shard(student) for span in spans for student in span}
    inputs = {span: torch.cat([shards[student].x for student in span]) for span in spans}
    task = cache(lambda span, again, rows: Teach(x=inputs[span], again=again, afresh=afresh, named_rows=rows))
    tasks = {
        c: task(draft.plan.taught_by(c), bool(draft.get(LABELS, c)), (named_rows or {}).get(c, ())) for c in clients
    }

    def take(answers: Answers[Taught]) -> dict[str, Failure]:
        failed = answers.explained().failed
        for client, reply in answers.usable.items():
            students = draft.plan.taught_by(client)
            sizes = [len(shards[student].x) for student in students]
            try:
                labels.check(reply.labels, reply.counts, sum(sizes), len(draft.folder.config.data.classes))
            except ValueError as error:
                failed[client] = Failure(str(error))
                continue
            tensors = None
            if reply.counts.any():
                parts = zip(students, reply.labels.split(sizes), strict=True)
                tensors = {str(student): shards[student].blank(part) for student, part in parts}
                tensors[COUNTS] = reply.counts
            draft.put_labels(client, tensors, omissions(told, client) | calls.conditions({client: reply}).notes())
            draft.drop((DROPPED, client))
        draft.use_exclusions(draft.folder.exclusions())
        return failed

    with draft.folder.database.transaction(write=False):  # so that the omissions noted are those sent
        told = draft.folder.exclusions()
        return calls.call(draft.folder, tasks).then(take)


def go_on_without(draft: Draft, failed: Mapping[str, Failure]) -> None:
    """Leave these teachers' slots empty, as `exclude` would, unless they have earlier labels that may still serve."""
    for client, failure in failed.items():
        if draft.barred(client):
            draft.drop_labels(client)
        draft.put((DROPPED, client), None, [client_source(client)], round=1, client=client, reason=failure.reason)
    if failed:
        logger.warning("Going on without %s. Training again asks once more.", first_reason(failed))
