"""Random sequences of requests, alone and queued together, while files are edited, removed and put back."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from tests.hospitals import PURGE, Hospitals, files_with, patients, renamed_wards, respelt_ids, shuffled

CLIENTS, LEAVERS, MARKED = "abcdef", "abc", range(2, 6)
KINDS = {
    "numbered": ({}, 12),
    "ids": ({"ids": True}, 12),
    "pooled": ({"ids": True, "pooled": True}, 8),
    "a share each round": ({"ids": True, "fraction": 0.5}, 8),
    "purge": ({"ids": True, **PURGE}, 6),
}
WAYS = [{}, {"replay": 0}, {"hold": True}, {"method": "retrain"}, {"method": "retrain", "hold": True}]
REQUESTS = st.tuples(st.sampled_from(LEAVERS), st.booleans(), st.sampled_from(WAYS))


def planted(client):
    """Some rows of each client that may leave have a label and a ward that nobody else has, and far higher ages."""
    rows = patients(client, 30)
    for number in MARKED if client in LEAVERS else ():
        rows[number] = [
            rows[number][0],
            f"{400 + number}.0",
            rows[number][2],
            f"cell-of-{client}",
            f"label-of-{client}",
        ]
    return rows


def machine(options, scratch):
    class Project(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.first = {client: planted(client) for client in CLIENTS}
            self.project = Hospitals(Path(tempfile.mkdtemp(dir=scratch), "project"), rows=self.first, **options)
            self.name, self.rounds = self.project.train(rounds=3).path.name, 3

        @property
        def run(self):
            return fedunlearn.Run(self.project.home / "runs" / self.name)

        def erased(self):
            """The clients, and the others whose marked rows, that are erased for good."""
            exclusions = self.run.folder.exclusions()
            targets = [r.target for r in exclusions.erasures if r.state == "done" and exclusions.is_final(r)]
            clients = {client for target in targets for client in target.whole_clients}
            return clients, {target.clients[0] for target in targets if target.samples} - clients

        def marked(self, client):
            return [f"{client}-p{number}" if self.project.ids else str(number) for number in MARKED]

        @rule(requests=st.lists(REQUESTS, min_size=1, max_size=3))
        def queue_together(self, requests):
            run, accepted = self.run, []
            for client, only_rows, way in requests:
                with suppress(fedunlearn.Refused):
                    accepted.append(
                        run.submit(
                            ForgetRequest(clients=[client], samples=self.marked(client) if only_rows else None, **way)
                        )
                    )
                    assert accepted[-1].target.clients == (client,) and bool(accepted[-1].target.samples) == only_rows
            for request in accepted:
                run.wait(request.id)

        @rule(label=st.sampled_from(["no", "yes"]))
        def suppress_and_restore_a_class(self, label):
            run, held = self.run, self.run.folder.exclusions().held
            if run.folder.settings.strategy != "purge":
                run.restore(run.forget(label=label).id)
            assert run.folder.exclusions().held == held

        @precondition(lambda self: self.run.folder.exclusions().held)
        @rule(action=st.sampled_from(["restore", "commit"]))
        def end_the_hold(self, action):
            getattr(self.run, action)(self.run.folder.exclusions().held.id)

        @rule(client=st.sampled_from(CLIENTS), edit=st.sampled_from([renamed_wards, respelt_ids, shuffled]))
        def edit_a_file(self, client, edit):
            if client in self.project.rows:
                self.project.write(**{client: edit(self.project.rows[client])})

        @rule(client=st.sampled_from(CLIENTS), rows=st.sampled_from([None, slice(20), slice(None)]))
        def remove_cut_or_restore_a_file(self, client, rows):
            self.project.write(**{client: rows and self.first[client][rows]})

        @rule()
        def delete_what_is_erased_from_the_files(self):
            clients, owners = self.erased()
            kept = {c: [row for row in self.project.rows.get(c, ()) if row[4] in ("no", "yes")] or None for c in owners}
            self.project.write(**kept | dict.fromkeys(clients))

        @rule()
        def move_the_project(self):
            self.project.move(Path(tempfile.mkdtemp(dir=scratch), "project"))

        @rule()
        def train_on(self):
            with suppress(fedunlearn.Refused):
                self.rounds = fedunlearn.train(
                    out=self.run.path, settings={"rounds": self.rounds + 1}
                ).folder.settings.rounds

        @invariant()
        def it_verifies_and_holds_no_marker_of_the_erased(self):
            run = self.run
            assert run.verify().ok
            if not run.folder.exclusions().held:
                for client in set.union(*self.erased()):
                    assert files_with(f"of-{client}", run.path) == [] or any(
                        "could not be agreed" in q for r in run.status().requests for q in r.qualifications or ()
                    )

        def teardown(self):
            """With the files as they are, `retrain` is right or refused. With them back, it is right."""
            if held := self.run.folder.exclusions().held:
                self.run.restore(held.id)
            with suppress(fedunlearn.Refused):
                self.retrain("e", strictly=False)
            self.project.write(**self.first)
            self.retrain("f", strictly=True)

        def retrain(self, client, strictly):
            run = fedunlearn.train(out=self.run.path)
            for request in run.folder.exclusions().erasures if strictly else ():  # those that failed are still owed
                if request.state == "failed":
                    run.forget(request.target.clients, samples=request.target.samples, method="retrain")
            receipt, project = run.forget(client, method="retrain"), self.project
            clients, owners = self.erased()
            assert receipt.guarantee == "exact"
            if not strictly and any(not note.startswith("The client keeps") for note in receipt.qualifications):
                return
            assert receipt.qualifications == ()
            fresh = project.twin(**self.first).excluding(
                clients, {c: self.marked(c) for c in owners}, rounds=self.rounds
            )
            assert receipt.model_after == fresh.model_sha256
            assert not [name for client in clients | owners for name in files_with(f"of-{client}", run.path)]
            if options.keys() <= {"ids", "pooled"} and (project.ids or not owners):
                rest = {c: [row for row in self.first[c] if row[4] in ("no", "yes")] for c in owners}
                never = project.twin(**self.first | rest | dict.fromkeys(clients))
                assert receipt.model_after == never.train(rounds=self.rounds).model_sha256

    return Project


@pytest.mark.parametrize(("options", "examples"), KINDS.values(), ids=KINDS)
def test_after_any_sequence_retraining_equals_a_fresh_run_or_says_why_not(options, examples, tmp_path):
    run_state_machine_as_test(
        machine(options, tmp_path), settings=settings(max_examples=examples, stateful_step_count=8)
    )
