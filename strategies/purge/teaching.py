"""One exchange with teachers: transfer rows out, soft labels back."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import torch
from flwr.app import Message

from fedunlearn.ledger.store import client_source
from fedunlearn.purge import labels
from fedunlearn.purge.messages import Taught, Teach
from strategies import calls
from strategies.purge.draft import COUNTS, Draft
from strategies.purge.stored import DROPPED, LABELS, omissions

logger = logging.getLogger("fedunlearn")


class Teaching:
    def __init__(
        self,
        draft: Draft,
        clients: Sequence[str],
        named_rows: Mapping[str, tuple[str, ...]] | None = None,
        afresh: bool = False,
    ) -> None:
        self._draft, self.clients = draft, clients
        spans = {draft.plan.taught_by(client) for client in clients}
        self._shards = {student: draft.shard(student) for span in spans for student in span}
        inputs = {span: torch.cat([self._shards[student].x for student in span]) for span in spans}
        tasks: dict[str, Teach] = {}
        alike: dict[object, Teach] = {}
        for client in clients:
            span, rows = draft.plan.taught_by(client), (named_rows or {}).get(client, ())
            again = draft.get(LABELS, client) is not None
            task = Teach(x=inputs[span], again=again, afresh=afresh, named_rows=rows)
            tasks[client] = alike.setdefault((span, again, rows), task)
        with draft.folder.database.transaction(write=False):  # so that the omissions noted are those sent
            self._told = draft.folder.standing()
            self.messages = calls.instructions(draft.folder, tasks)

    def take(self, replies: Iterable[Message]) -> dict[str, str]:
        """Put the usable replies into the draft, and return why each of the other teachers gave none."""
        draft = self._draft
        answers = calls.answers(draft.folder, self.clients, replies, Taught)
        calls.explain(answers)
        failed = dict(answers.dropped)
        for client, reply in answers.usable.items():
            shards = {student: self._shards[student] for student in draft.plan.taught_by(client)}
            sizes = [len(shard.x) for shard in shards.values()]
            try:
                labels.check(reply.labels, reply.counts, sum(sizes), len(draft.folder.brief.data.classes))
            except ValueError as error:
                failed[client] = str(error)
                continue
            tensors = None
            if reply.counts.any():
                parts = zip(shards.items(), reply.labels.split(sizes), strict=True)
                tensors = {str(student): shard.blank(part) for (student, shard), part in parts} | {COUNTS: reply.counts}
            draft.put_labels(client, tensors, omissions(self._told, client) | calls.conditions({client: reply}).notes())
            draft.drop((DROPPED, client))
        draft.heed(draft.folder.standing())
        return failed


def go_on_without(draft: Draft, failed: Mapping[str, str]) -> None:
    """Leave these teachers' slots empty, as `exclude` would, unless they have earlier labels that may still serve."""
    for client, reason in failed.items():
        if draft.barred(client):
            draft.drop_labels(client)
        draft.put((DROPPED, client), None, [client_source(client)], round=1, client=client, reason=reason)
    if failed:
        logger.warning("Going on without %s. Training again asks once more.", calls.first_reason(failed))
