"""Settings, requests and replies that cannot be used are refused, or are gone on without."""

import numpy as np
import pytest
import torch
from flwr.app import Message

import fedunlearn
from fedunlearn.flower import wire
from fedunlearn.methods.purge.messages import Taught


def test_more_students_than_teachers_become_one_each(purge, caplog):
    status = purge(data__clients=2, purge__students=9).status()
    assert status.details == {"student_of": {"0": 0, "1": 1}, "students_served": [0, 1]}
    assert "a student needs a teacher, so there are 2" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"purge__transfer_share": 0.02}, "too few transfer rows: 8 cannot fill 3 .* Raise purge.transfer-share"),
        ({"purge__transfer_share": 1e-6}, "too few transfer rows"),
        ({"purge__transfer": "wide.npz"}, "shape"),
        ({"purge__transfer": "missing.npz"}, "missing.npz"),
        ({"purge__teacher_models": "77=cnn"}, 'names "77", which is no client'),
        ({"purge__teacher_models": "1=cnnn"}, 'Did you mean "cnn"'),
        ({"exclude_transfer_rows": "ids.txt"}, 'no row "nowhere"'),
    ],
)
def test_a_run_that_cannot_train_is_refused_before_its_folder_is_made(purge, tmp_path, changes, message):
    np.savez(tmp_path / "wide.npz", x=np.zeros((50, 9), np.float32))
    (tmp_path / "ids.txt").write_text("nowhere")
    with pytest.raises(fedunlearn.Refused, match=message):
        purge(out=tmp_path / "never", **changes)
    assert not (tmp_path / "never").exists()


def test_transfer_rows_are_never_taken_from_clients_files(purge, client_files):
    with pytest.raises(fedunlearn.Refused, match=r"Name a file of them in purge\.transfer"):
        purge(data__source=client_files("a", "b"), model__name="mlp")


def test_a_request_that_cannot_be_done_changes_nothing(copy, ids, snapshot):
    run = copy()
    before = snapshot(run.path)
    for request, message in [
        ({"transfer_rows": [ids["transfer"][0], ids["0"][0]]}, f'no row "{ids["0"][0]}"'),
        ({"transfer_rows": ids["transfer"]}, "no student would be left"),
        ({"client": "0", "samples": ids["transfer"][0]}, "no row"),
        ({"client": "0", "hold": True}, "does not take hold"),
        ({"client": "0", "method": "lmcleaner"}, "methods are purge, retrain"),
    ]:
        with pytest.raises(fedunlearn.Refused, match=message):
            run.forget(**request)
    assert snapshot(run.path) == before


def test_teachers_whose_labels_are_not_probabilities_leave_empty_slots(purge, tampered, without):
    lies = {
        "0": (lambda labels, counts: (labels * 2, counts), "not probabilities"),
        "1": (lambda labels, counts: (labels * torch.nan, counts), "not finite"),
        "3": (lambda labels, counts: (labels + torch.tensor([-2, 2, *[0] * 8]), counts), "not probabilities"),
        "4": (lambda labels, counts: (labels[1:], counts), "of shape"),
        "5": (lambda labels, counts: (labels, -counts), "class counts"),
    }

    def lie(message, context, call_next):
        reply, client = call_next(message, context), context.node_config["client-id"]
        if client not in lies:
            return reply
        honest = wire.decode(reply.content, Taught)
        labels, counts = lies[client][0](honest.labels, honest.counts)
        return Message(wire.encode(Taught(labels=labels, counts=counts)), reply_to=message)

    status = purge(engine=tampered(lie)).status()
    assert {r.client: lies[r.client][1] in r.reason for r in status.dropped_replies} == dict.fromkeys(lies, True)
    assert status.model_sha256 == without(lies).model_sha256


def test_a_teacher_that_hangs_is_gone_on_without(purge, client_files, tmp_path):
    folder = client_files("a", "b", "c")
    np.savez(folder / "b.npz", x=np.full((40, 4), 7, np.float32), y=["sick", "well"] * 20)
    np.savez(tmp_path / "transfer.npz", x=np.random.default_rng(0).normal(size=(60, 4)))
    settings = {"data__source": folder, "model__name": "tests.models:Fragile", "purge__transfer": "transfer.npz"}
    status = purge(**settings, timeout=5).status()
    assert [(reply.client, "timeout" in reply.reason) for reply in status.dropped_replies] == [("b", True)]
    assert status.model_sha256 == purge(**settings, exclude="b").model_sha256


def test_a_teacher_that_missed_training_takes_its_slot_at_the_next(purge, copy, offline, tensors_on_disk):
    run, whole = purge(engine=offline("0", "4")), copy()
    assert run.model_sha256 != whole.model_sha256
    purge(out=run.path)
    assert run.model_sha256 == whole.model_sha256 and tensors_on_disk(run) == tensors_on_disk(whole)
    assert not run.status().dropped_replies


def test_training_stops_where_no_teacher_answers_or_a_student_diverges(purge, offline):
    with pytest.raises(fedunlearn.FedUnlearnError, match='every teacher failed: client "0": no reply'):
        purge(engine=offline(*"0123456"))
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"try a lower purge\.student-lr"):
        purge(purge__student_lr=1e30)


def test_a_site_that_joins_later_moves_no_slot(copy):
    run, reference = copy(), copy()
    run.folder.amend(clients=(*run.folder.manifest.clients, "late"))
    assert run.forget("2").model_after == reference.forget("2").model_after
    assert run.forget("late").model_after == reference.model_sha256
