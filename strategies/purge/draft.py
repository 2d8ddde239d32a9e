"""Changes to a purge run's store, gathered so that they can be published at once."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fedunlearn.core.state_dicts import sha256
from fedunlearn.methods.purge.transfer import Shard
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import Staged, client_source
from fedunlearn.strategies.publishing import publish
from fedunlearn.strategies.purge.stored import LABELS, SHARD, Name, Stored

COUNTS = "counts"
"""A teacher's stored labels are under this name, and under the number of each student that it teaches."""


class Draft(Stored):
    """Unpublished changes to the store. It reads as the store would with the changes made."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._staged: dict[Name, Staged] = {}
        self._retired: set[str] = set()

    @property
    def staged(self) -> list[Staged]:
        return list(self._staged.values())

    @property
    def retired(self) -> list[str]:
        return sorted(self._retired)

    def publish(self) -> None:
        publish(self.folder, self.staged, self.retired)
        if self._retired:
            self.folder.store.delete_unnamed()

    def put(
        self, name: Name, tensors: Mapping[str, Tensor] | None, made_from: Iterable[str] = (), **notes: Any
    ) -> None:
        self.drop(name)
        self._staged[name] = self.folder.store.stage(*name, tensors, made_from, notes)
        self.artefacts[name] = self._staged[name].artefact

    def drop(self, name: Name) -> None:
        self._staged.pop(name, None)
        if artefact := self.artefacts.pop(name, None):
            self._retired.add(artefact.name)

    def roll_back(self, student: int, first: int) -> None:
        for number in range(first, self.plan.slices(student)):
            self.drop(self.checkpoint_name(student, number))

    def put_shard(self, student: int, whole: Shard) -> Shard:
        """Store it with the gaps that are in force, and return it as stored."""
        shard = whole.without(gaps := self.gaps_in(whole))
        ends = self.plan.ends(student, shard.keys[shard.kept])
        self.put((SHARD, str(student)), shard.tensors(), ends=ends, gaps=len(gaps), subjects=whole.subjects is not None)
        return shard

    def put_labels(self, client: str, tensors: Mapping[str, Tensor] | None, notes: Mapping[str, Any]) -> None:
        """Store a teacher's labels, or `None` if it has no rows. Unchanged labels cost its students nothing."""
        old = self.get(LABELS, client)
        if not (tensors and old and old.file and sha256(self.folder.store.read(old)) == sha256(tensors)):
            self._roll_back_students(client, joining=tensors is not None)
        self.put((LABELS, client), tensors, [client_source(client)], **notes)

    def drop_labels(self, client: str) -> None:
        self._roll_back_students(client, joining=False)
        self.drop((LABELS, client))

    def scrub(self, students: Iterable[int]) -> None:
        """Take out of these students what needs no teacher's help: whole clients, and transfer rows."""
        students = list(students)
        for client in self.teachers_of(students):
            if client not in self.eligible and self.get(LABELS, client):
                self.drop_labels(client)
        narrowed: dict[int, Shard] = {}
        for student in filter(self.has_new_gaps, students):
            self.roll_back(student, self.first_new_gap(student))
            narrowed[student] = self.put_shard(student, self.shard(student))
        for client in self.teachers_of(narrowed):
            if (labels := self.get(LABELS, client)) and labels.file:
                tensors = self.folder.store.read(labels)
                tensors |= {str(s): narrowed[s].blank(tensors[str(s)]) for s in narrowed if str(s) in tensors}
                self.put((LABELS, client), tensors, [client_source(client)], **labels.notes)

    def _roll_back_students(self, client: str, joining: bool) -> None:
        for student in self.plan.taught_by(client):
            present = self.present(student) if self.trained(student) else None
            if present is not None and (joining or client in present):
                self.roll_back(student, self.plan.first_labelled(student, client, present))
