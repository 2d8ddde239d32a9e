"""Random sequences of training, forgetting, restoring, crashing and reopening keep the run's invariants."""

import shutil
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import fedunlearn
from fedunlearn.storage import disk
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.requests import Requests
from fedunlearn.storage.store import client_source

BASE = {"rounds": 5, "data.clients": 7, "data.limit": 400, "data.partition": "iid", "model.name": "tests.models:tiny"}
RUNS = {
    "fedavg": (
        {"fraction": 0.8},
        [{}, {"replay": 0}, {"hold": True}, {"method": "retrain"}, {"method": "fedup"}],
    ),
    "purge": (
        {"purge.students": 2, "purge.teacher-epochs": 1, "purge.student-epochs": 1, "purge.teacher-slices": 1},
        [{}, {"method": "retrain"}],
    ),
}
CRASHES = st.none() | st.tuples(st.sampled_from([(disk, "sync"), (Requests, "save")]), st.integers(1, 6))


class Crash(BaseException):
    """Nothing catches it, as nothing catches a kill."""


@contextmanager
def crashing(crash):
    (owner, name), calls_left = crash or ((disk, "sync"), -1)
    real = getattr(owner, name)

    def fatal(*arguments):
        nonlocal calls_left
        result, calls_left = real(*arguments), calls_left - 1
        if calls_left == 0:
            raise Crash
        return result

    with patch.object(owner, name, fatal), suppress(Crash):
        yield


def machine(strategy, scratch):
    own, options = RUNS[strategy]

    @cache
    def fresh(exclude="", classes="", rounds=5):
        changes = {"strategy": strategy, "exclude": exclude, "exclude-classes": classes, "rounds": rounds}
        return fedunlearn.train(out=tempfile.mkdtemp(dir=scratch), settings=BASE | own | changes)

    class Federation(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.run = fedunlearn.Run(shutil.copytree(fresh().path, Path(tempfile.mkdtemp(dir=scratch), "run")))
            self.accepted, self.receipts = set(), []

        def answer(self, submit, crash):
            with suppress(fedunlearn.Refused):
                request = submit()
                self.accepted.add(request.id)
                with crashing(crash):
                    self.run.wait(request.id)

        @rule(client=st.sampled_from("01234"), option=st.sampled_from(options), crash=CRASHES)
        def forget_a_client(self, client, option, crash):
            self.answer(lambda: self.run.submit(ForgetRequest(clients=[client], **option)), crash)

        @rule(label=st.sampled_from("12"), method=st.sampled_from([None, "retrain"]), crash=CRASHES)
        def forget_a_class(self, label, method, crash):
            self.answer(lambda: self.run.submit(ForgetRequest(label=label, method=method)), crash)

        @precondition(lambda self: self.reversible())
        @rule(action=st.sampled_from(["restore", "commit"]), place=st.integers(0, 3), crash=CRASHES)
        def restore_or_commit(self, action, place, crash):
            request = self.reversible()[place % len(self.reversible())]
            self.answer(lambda: self.run.submit_related(action, request.id), crash)

        @rule(more=st.integers(0, 2 * (strategy != "purge")), crash=CRASHES)
        def train(self, more, crash):
            with crashing(crash):
                fedunlearn.train(out=self.run.path, settings={"rounds": self.run.folder.settings.rounds + more})

        @rule()
        def move_and_reopen(self):
            self.run = fedunlearn.Run(shutil.move(self.run.path, Path(tempfile.mkdtemp(dir=scratch), "run")))

        def reversible(self):
            return [r for r in self.run.folder.exclusions().in_force if r.hold or r.guarantee == "suppressed"]

        @invariant()
        def no_request_is_lost_and_no_receipt_changes(self):
            requests = self.run.status().requests
            assert self.accepted <= {r.id for r in requests} and not [r.error for r in requests if r.error]
            assert all(receipt in requests for receipt in self.receipts)
            self.receipts = [r for r in requests if r.finished]

        @invariant()
        def what_is_stored_is_whole_and_holds_nothing_of_the_erased(self):
            assert [p for p in self.run.verify().problems if "is not named in the ledger" not in p] == []
            for client, state in self.run.status().clients.items():
                assert state != "forgotten" or not self.run.folder.store.made_from(client_source(client))

        def teardown(self):
            """Once it has been let finish, the run is what its receipts say."""
            run = fedunlearn.train(out=self.run.path)
            exclusions, status = run.folder.exclusions(), run.status()
            assert all(r.state == "done" for r in status.requests) and run.verify().ok and not run.folder.store.strays()
            probabilities = run.predict("digits")
            assert (
                np.isfinite(probabilities).all()
                and not probabilities[:, list(exclusions.hidden_classes - exclusions.omitted_classes)].any()
            )
            if not exclusions.held and not any(r.guarantee == "suppressed" for r in status.requests):
                with suppress(fedunlearn.Refused):
                    run.forget("5", method="retrain")
                gone = ",".join(client for client, state in run.status().clients.items() if state == "forgotten")
                classes = ",".join(map(str, sorted(exclusions.omitted_classes)))
                assert run.model_sha256 == fresh(gone, classes, run.folder.settings.rounds).model_sha256

    return Federation


@pytest.mark.parametrize(("strategy", "examples"), [("fedavg", 25), ("purge", 6)])
def test_any_sequence_keeps_the_invariants(strategy, examples, tmp_path):
    run_state_machine_as_test(
        machine(strategy, tmp_path), settings=settings(max_examples=examples, stateful_step_count=8)
    )
