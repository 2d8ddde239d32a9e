"""`retrain` on a purge run: every teacher and every student again, from no checkpoint."""

from collections.abc import Sequence

from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies.purge.stored import Stored
from fedunlearn.strategies.unlearners.purge.method import PurgeUnlearner


class RetrainEnsemble(PurgeUnlearner):
    name = "retrain"
    afresh = True

    def is_default_for(self, target: Target) -> bool:
        return True

    def needs_clients(self, request: Request) -> bool:
        return True

    def _students(self, stored: Stored, request: Request) -> Sequence[int]:
        return stored.plan.students

    def _needed(self, stored: Stored, request: Request) -> frozenset[str]:
        """Find the teachers that must answer. One that the run has gone on without is asked, but may stay away."""
        return (stored.eligible - stored.absent()) | super()._needed(stored, request)

    def _teachers(self, stored: Stored, request: Request) -> list[str]:
        return [client for client in stored.plan.roster if client in stored.eligible]
