from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedunlearn.errors import NotFound, Refused
from fedunlearn.methods.privacy import noise_multiplier, total_epsilon


def test_requests_from_other_threads_are_served_between_steps(loop):
    run = loop().train(8)
    with ThreadPoolExecutor(4) as pool:
        submitted = [pool.submit(run.cleaner.request_delete, batches=[batch]) for batch in (1, 3, 3, 6)]
        run.train(4)
    run.train(1)
    assert [call.result().result(0).batches.count(b) for call, b in zip(submitted, (1, 3, 3, 6), strict=True)] == [
        1
    ] * 4
    assert sorted(batch for audit in run.cleaner.audits for batch in audit.batches) == [1, 3, 6]
    assert run.equals(loop(plain=True).train(13, batches=[1, 3, 6]))


def test_a_request_in_the_middle_of_a_step_waits_for_its_end(loop):
    run = loop().train(3)
    run.cleaner.hooks.before_step.append(lambda step: run.cleaner.request_delete(batches=[step]))
    assert run.train(1).equals(loop(plain=True).train(3))


def test_a_later_request_shares_the_next_pass(loop):
    run = loop().train(6)
    later = run.cleaner.request_delete(batches=[1], when="later")
    assert run.train(3).cleaner.audits == ()
    now = run.cleaner.request_delete(batches=[7])
    run.train(1)
    assert later.result(0) is now.result(0) and now.result(0).steps == (1, 7)


@pytest.mark.parametrize(("when", "asked_at", "served_at"), [("later", 6, 11), ("later", 11, 12), ("now", 11, 12)])
def test_an_accepted_request_is_served_before_its_step_leaves_the_window(loop, when, asked_at, served_at):
    run = loop(window=8).train(asked_at)
    future = run.cleaner.request_delete(batches=[3], when=when)
    assert run.train(20 - asked_at).equals(loop(plain=True).train(20, batches=[3]))
    assert future.result(0).applied_at == served_at


def test_the_same_request_twice_gives_one_record(loop):
    run = loop().train(5)
    first = run.delete(batches=[1])
    again = run.cleaner.request_delete(batches=[1])
    assert run.cleaner.apply_unlearn() is None
    assert run.cleaner.audits == (first,) == (again.result(0),)


@pytest.mark.parametrize("steps", [10, 30])
def test_a_step_outside_the_log_is_refused_naming_the_window_that_was_needed(loop, steps):
    """The sample was used again inside the window, which must not hide its first use."""
    with pytest.raises(Refused, match=f"needs window={steps - 1}, not 8"):
        loop(window=8, epoch=6).train(steps).cleaner.request_delete(samples=[9])
    assert loop(window=steps - 1, epoch=6).train(steps).delete(samples=[9]).steps == tuple(range(1, steps, 6))


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({}, Refused, "nothing"),
        ({"batches": [1, 99]}, NotFound, "batch 99"),
        ({"samples": "3"}, NotFound, "sample '3'"),
        ({"batches": [1], "when": "soon"}, Refused, "now, later"),
        ({"batches": [1], "epsilon": 0}, Refused, "epsilon"),
        ({"batches": [1], "epsilon": 1, "delta": 1}, Refused, "delta"),
    ],
)
def test_a_bad_request_is_refused_and_not_queued(loop, arguments, error, said):
    cleaner = loop().train(3).cleaner
    with pytest.raises(error, match=said):
        cleaner.request_delete(**arguments)
    assert cleaner.apply_unlearn() is None


def test_a_refusal_between_steps_stops_neither_training_nor_other_requests(loop):
    run = loop(keep=False).train(5)
    bad, good = run.cleaner.request_delete(samples=[9]), run.cleaner.request_delete(batches=[2])
    with pytest.warns(RuntimeWarning, match="whole_batches"):
        run.train(2)
    assert isinstance(bad.exception(0), Refused) and good.result(0).steps == (2,)


def test_the_innocent_rows_of_a_deleted_batch_are_handed_back_and_can_be_fed_again(loop):
    run = loop(epoch=4).train(4)
    assert run.delete(samples=[9, 10], whole_batches=True).refeed == (8, 11, 12, 13, 14, 15)
    never = loop(epoch=4, plain=True).train(4, batches=[1])
    assert run.train(4, samples=[9, 10]).equals(never.train(4, samples=[9, 10]))


@pytest.mark.parametrize("target", [{"batches": [1]}, {"samples": [9]}])
def test_deleted_data_is_not_trained_on_in_the_next_epoch(loop, target):
    run = loop(epoch=4).train(4)
    run.delete(**target)
    with pytest.raises(Refused, match="bring it back"):
        run.train(2)


def test_drop_deleted_filters_a_batch(loop):
    run = loop().train(2)
    run.delete(samples=[9])
    rows, ids = run.cleaner.drop_deleted(torch.tensor([80, 90, 100]), torch.tensor([8, 9, 10]))
    assert (rows.tolist(), ids) == ([80, 100], (8, 10))


def test_after_a_commit_the_log_is_that_of_a_run_without_the_rows(loop):
    run = loop().train(10)
    run.delete(samples=[17, 18])
    mine, never = run.cleaner.state_dict(), loop().train(10, samples=[17, 18]).cleaner.state_dict()
    torch.testing.assert_close(mine["snapshots"], never["snapshots"], rtol=0, atol=0)
    for a, b in zip(mine["entries"], never["entries"], strict=True):
        assert torch.equal(a["gradient"]["values"], b["gradient"]["values"])
        assert torch.equal(a["batches"][0]["data"]["x"], b["batches"][0]["data"]["x"])


def test_a_correction_can_be_compared_and_rolled_back_until_it_is_committed(loop):
    run, untouched = loop().train(10), loop(plain=True).train(10)
    cleaner, never = run.cleaner, loop(plain=True).train(10, batches=[4])
    future = cleaner.request_delete(batches=[4])
    correction = cleaner.compute_correction(method="correct")
    assert run.equals(untouched)

    cleaner.apply_correction(correction)
    before, after = cleaner.compare(never.model.state_dict())
    assert (before, after) == pytest.approx((untouched.distance(never), run.distance(never)))
    assert after < 0.1 * before and not future.done()
    with pytest.raises(Refused, match="commit"):
        cleaner.state_dict()
    with pytest.raises(Refused, match=r"no 0\.weight"):
        cleaner.compare({})
    cleaner.rollback()
    assert run.equals(untouched) and cleaner.audits == ()

    assert cleaner.apply_unlearn(method="replay") is future.result(0) and run.equals(never)
    with pytest.raises(Refused, match="No correction"):
        cleaner.rollback()
    with pytest.raises(Refused, match="Compute it again"):
        cleaner.apply_correction(correction)


def test_training_on_commits_and_cancelling_withdraws(loop):
    run = loop().train(6)
    assert run.cleaner.request_delete(batches=[1]).cancel()
    future = run.cleaner.request_delete(batches=[4])
    run.cleaner.apply_correction(run.cleaner.compute_correction())
    assert run.train(2).equals(loop(plain=True).train(8, batches=[4])) and future.done()


def test_noise_is_calibrated_to_the_bound_and_composed_over_requests(loop):
    noisy, quiet, again = (loop(method="correct").train(10) for _ in range(3))
    noisy.cleaner.request_delete(batches=[2], epsilon=50)
    audit = noisy.delete(batches=[4], epsilon=8)
    quiet.delete(batches=[2, 4])
    again.delete(batches=[2, 4], epsilon=8)
    assert (audit.guarantee, audit.total_epsilon) == ("conditional", pytest.approx(8))
    assert audit.noise_std == noise_multiplier(8, 1e-5) * audit.bound
    assert 0.6 < (noisy.weights() - quiet.weights()).std() / audit.noise_std < 1.4  # six standard errors
    assert not noisy.equals(again)
    both = [noise_multiplier(8, 1e-5), noise_multiplier(2, 1e-6)]
    assert noisy.delete(batches=[6], epsilon=2, delta=1e-6).total_epsilon == total_epsilon(both, 1e-6)


def test_a_later_replay_keeps_earlier_noise_and_needs_none_of_its_own(loop):
    noisy, quiet = (loop().train(10) for _ in range(2))
    noisy.delete({"method": "correct"}, batches=[4], epsilon=1)
    quiet.delete({"method": "correct"}, batches=[4])
    noise = noisy.weights() - quiet.weights()
    audit = noisy.delete(batches=[2], epsilon=1)
    quiet.delete(batches=[2])
    assert (audit.guarantee, audit.noise_std) == ("exact", 0)
    torch.testing.assert_close(noisy.weights() - quiet.weights(), noise)
