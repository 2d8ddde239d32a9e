"""Kills, requests in the middle of training, and requests that fail or turn out to be void."""

import os
import signal
from functools import partial

import pytest

import fedunlearn
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.storage import disk
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies.loop import Loop
from fedunlearn.strategies.purge.strategy import Distillation
from fedunlearn.strategies.purge.student import StudentJob
from tests import forked


def die_after(writes, path, settings):
    left = iter(range(writes - 1))

    def write(real, *arguments):
        real(*arguments)
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    disk.write, disk.write_tensors = partial(write, disk.write), partial(write, disk.write_tensors)
    fedunlearn.train(out=path, settings=settings)


def kill(writes, path, settings):
    process = forked.CONTEXT.Process(target=die_after, args=(writes, path, settings))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(("writes", "most_slices"), [(18, 27), (44, 8)], ids=["among teachers", "among students"])
def test_a_killed_run_resumes_from_its_checkpoints(
    purge_settings, copy, tensors_on_disk, tmp_path, monkeypatch, writes, most_slices
):
    kill(writes, tmp_path / "killed", purge_settings)
    fitted, real = [], Learner.fit
    monkeypatch.setattr(Learner, "fit", lambda *arguments: fitted.append(real(*arguments)))
    run, unbroken = fedunlearn.train(out=tmp_path / "killed"), copy()
    assert 0 < len(fitted) <= most_slices  # of 7 × 3 for teachers and 14 for students
    assert run.model_sha256 == unbroken.model_sha256 and tensors_on_disk(run) == tensors_on_disk(unbroken)


@pytest.mark.parametrize("writes", [2, 7], ids=["at the teacher", "at the student"])
def test_a_killed_request_is_finished_once_and_serves_nothing_of_its_target_meanwhile(
    copy, ids, without, tensors_on_disk, writes
):
    run = copy()
    request = run.submit(ForgetRequest(clients=["0"], samples=ids["0"][:9]))
    kill(writes, run.path, {})
    assert run.status().details["students_served"] == [1, 2] and run.verify().ok
    receipt, fresh = run.wait(request.id), without(rows={"0": ids["0"][:9]})
    assert run.status().requests == [receipt] and receipt.model_after == fresh.model_sha256
    assert tensors_on_disk(run) == tensors_on_disk(fresh)


@pytest.mark.parametrize("step", [2, 10], ids=["among teachers", "among students"])
def test_requests_in_the_middle_of_training_are_exact(purge, ids, without, tensors_on_disk, monkeypatch, step):
    fresh = without("1", {"0": ids["0"][:3], "6": ids["6"][:3]}, ids["transfer"][:3])
    asks = [ForgetRequest(clients=[client], samples=ids[client][:3]) for client in "06"]
    asks += [ForgetRequest(clients=["1"]), ForgetRequest(transfer_rows=ids["transfer"][:3])]
    real, steps = Distillation.training, []

    def after_a_step(strategy):
        steps.append(strategy)
        for ask in asks if len(steps) == step else ():
            fedunlearn.Run(strategy.folder.path).submit(ask)

    monkeypatch.setattr(Distillation, "training", lambda self, on: real(self, on).then(lambda _: after_a_step(self)))
    run = purge()
    assert [request.state for request in run.status().requests] == ["done"] * 4
    assert run.model_sha256 == fresh.model_sha256 and tensors_on_disk(run) == tensors_on_disk(fresh)


@pytest.mark.parametrize("cure", ["repeat", "train"])
def test_rows_of_a_teacher_that_is_away_stay_out_until_it_is_back(copy, offline, ids, without, tensors_on_disk, cure):
    rows, away = ids["3"][:4], copy(offline("3"))
    with pytest.raises(fedunlearn.FedUnlearnError, match='client "3": no reply'):
        away.forget("3", samples=rows)
    assert away.status().details["students_served"] == [0, 2]
    assert away.forget("4").model_after == without("34").model_sha256  # it does not bring the rows back
    run = fedunlearn.Run(away.path)
    run.forget("3", samples=rows) if cure == "repeat" else fedunlearn.train(out=run.path)
    fresh = without("4", {"3": rows})
    assert run.model_sha256 == fresh.model_sha256 and tensors_on_disk(run) == tensors_on_disk(fresh)
    assert not run.status().dropped_replies


def test_a_class_needs_every_teacher_and_changes_nothing_without_one(copy, offline, without):
    run = copy(offline("5"))
    before = run.model_sha256
    with pytest.raises(fedunlearn.FedUnlearnError, match='client "5"'):
        run.forget(label=2)
    assert run.model_sha256 == before
    assert fedunlearn.train(out=run.path).model_sha256 == without(exclude_classes="2").model_sha256


def test_rows_that_a_site_does_not_know_void_the_request_even_once_some_were_left_out(
    copy, ids, without, tensors_on_disk, monkeypatch, as_deployed
):
    run, fresh = copy(), without(rows={"1": ids["1"][:1]})
    good = run.submit(ForgetRequest(clients=["1"], samples=ids["1"][:1]))
    # As in a deployment, where only the site can tell.
    target = Target(clients=["1"], samples=[ids["1"][5], "no such row"])
    bad = run.folder.requests.save(Request(run=good.run, target=target, method="purge", guarantee="exact"))
    as_deployed(run)
    real = StudentJob.__call__

    def serve():
        with run.folder.locked(), LocalBackend(run.folder) as backend:
            Loop(run.folder, backend).serve()

    def interrupted(job):
        if run.folder.requests.get(bad.id).error:
            raise KeyboardInterrupt
        return real(job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StudentJob, "__call__", interrupted)
        serve()
    serve()
    receipt = run.folder.requests.get(bad.id)
    assert (receipt.state, receipt.outcome) == ("failed", "void") and "no such row" in receipt.error
    assert run.model_sha256 == fresh.model_sha256 and tensors_on_disk(run) == tensors_on_disk(fresh)
