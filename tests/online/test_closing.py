"""An accepted request is carried out or reported, and its future ends, however the cleaner's life does."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from fedunlearn.errors import NotFound, Refused

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


@pytest.mark.parametrize("when", ["now", "later"])
def test_close_serves_what_waits_and_then_accepts_nothing(loop, when):
    run = loop().train(6)
    future = run.cleaner.request_delete(batches=[3], when=when)
    run.train(int(when == "later")).cleaner.close()
    assert future.result(0).guarantee == "exact"
    assert run.equals(loop(plain=True).train(run.step, batches=[3]))
    run.cleaner.close()
    with pytest.raises(Refused, match="closed"):
        run.cleaner.request_delete(batches=[1])
    assert run.cleaner.state_dict()["requests"] == []


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_leaving_a_with_block_in_the_middle_of_a_step_serves_what_waits(loop, error):
    run = loop(layer=lambda: nn.BatchNorm1d(12))
    with pytest.raises(error) if error else nullcontext(), run.cleaner as cleaner:
        run.train(6).backward(6, range(48, 56))
        future = cleaner.request_delete(batches=[3, 6])
        if error:
            raise error
    run.optimizer.step()  # the unfinished gradient held batch 6
    assert future.result(0).steps == (3, 6)
    assert run.equals(loop(layer=lambda: nn.BatchNorm1d(12), plain=True).train(6, batches=[3]))


def test_close_commits_an_open_correction_and_serves_the_requests_after_it(loop):
    run = loop().train(6)
    first = run.cleaner.request_delete(batches=[1])
    run.cleaner.apply_correction(run.cleaner.compute_correction())
    second = run.cleaner.request_delete(batches=[4])
    run.cleaner.close()
    assert (first.result(0).steps, second.result(0).steps) == ((1,), (4,))
    assert run.equals(loop(plain=True).train(6, batches=[1, 4]))


def test_a_refusal_at_close_reaches_the_future_and_a_warning_and_holds_up_no_other(loop):
    run = loop(keep=False).train(5)
    bad, good = run.cleaner.request_delete(samples=[9]), run.cleaner.request_delete(batches=[2])
    with pytest.warns(RuntimeWarning, match="whole_batches"):
        run.cleaner.close()
    assert isinstance(bad.exception(0), Refused) and good.result(0).steps == (2,)


def fail_when_rerun(run, error):
    def hook(module, _):
        if not isinstance(module.weight, nn.Parameter):
            raise error

    run.model[0].register_forward_pre_hook(hook)


@pytest.mark.parametrize("serve", [lambda run: run.train(1), lambda run: run.cleaner.close()])
def test_an_error_in_a_deletion_reaches_the_future_and_the_caller(loop, serve):
    run = loop().train(5)
    future = run.cleaner.request_delete(batches=[2])
    fail_when_rerun(run, MemoryError())
    with pytest.raises(MemoryError), pytest.warns(RuntimeWarning, match="MemoryError"):
        serve(run)
    assert isinstance(future.exception(0), MemoryError)
    assert run.equals(loop(plain=True).train(run.cleaner.step))


def test_a_failed_deletion_does_not_hide_the_error_that_ended_the_block(loop):
    run = loop().train(5)
    fail_when_rerun(run, MemoryError())
    with pytest.raises(ZeroDivisionError), pytest.warns(RuntimeWarning), run.cleaner:
        future = run.cleaner.request_delete(batches=[2])
        raise ZeroDivisionError
    assert isinstance(future.exception(0), MemoryError)


def test_interrupting_close_ends_the_future(loop):
    run = loop().train(5)
    future = run.cleaner.request_delete(batches=[2])
    fail_when_rerun(run, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt), pytest.warns(RuntimeWarning, match="still holds"):
        run.cleaner.close()
    assert isinstance(future.exception(0), Refused)


def test_a_request_that_races_with_close_is_either_refused_or_served(loop):
    run, accepted = loop().train(30), {}

    def ask(batch):
        accepted[batch] = run.cleaner.request_delete(batches=[batch])

    ask(0)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ask, batch) for batch in range(1, 30)]
        run.cleaner.close()
    assert all("closed" in str(call.exception()) for call in calls if call.exception())
    assert all(batch in future.result(0).batches for batch, future in accepted.items())
    assert run.equals(loop(plain=True).train(30, batches=accepted))


def test_a_request_in_a_checkpoint_gets_a_future_and_is_served(loop):
    run, resumed = loop().train(6), loop().train(6)
    run.cleaner.request_delete(batches=[3], when="later")
    (future,) = resumed.cleaner.load_state_dict(run.cleaner.state_dict())
    resumed.cleaner.close()
    assert future.result(0).steps == (3,) and resumed.equals(loop(plain=True).train(6, batches=[3]))


def test_a_waiting_request_is_judged_again_when_an_earlier_state_is_loaded(loop):
    run = loop().train(2)
    early = run.cleaner.state_dict()
    future = run.train(4).cleaner.request_delete(batches=[5], when="later")
    run.train(1).cleaner.load_state_dict(early)
    with pytest.warns(RuntimeWarning, match="batch 5"):
        run.train(1)
    assert isinstance(future.exception(0), NotFound)


def test_a_state_without_the_optional_keys_loads(loop):
    run, resumed = loop().train(6), loop().train(6, batches=[1])
    run.delete(batches=[1])
    state = run.cleaner.state_dict()
    del state["skipped"], state["audits"][0]["doubts"]
    for entry in state["entries"]:
        del entry["edited"]
        for batch in entry["batches"]:
            del batch["scale"], batch["fate"], batch["attempt"]
    resumed.cleaner.load_state_dict(state)
    assert resumed.delete(batches=[4]).guarantee == "exact"
    assert resumed.equals(loop(plain=True).train(6, batches=[1, 4]))


def test_dropping_a_cleaner_ends_its_futures_even_if_the_model_lives_on(loop, caplog):
    run = loop().train(3)
    model, future = run.model, run.cleaner.request_delete(batches=[1])
    del run
    gc.collect()
    assert "without `close()`" in str(future.exception(0)) and "batches=(1,)" in caplog.text
    model(torch.ones(1, 6, device=model[0].weight.device)).sum().backward()


NEVER_CLOSED = """
import threading, torch
from fedunlearn.online import LMCleaner

model, loss = torch.nn.Linear(2, 1), lambda model, batch: model(batch).sum()
optimizer = torch.optim.SGD(model.parameters())
cleaner = LMCleaner(model, optimizer, loss, window=5)
cleaner.register_step(torch.ones(2))
loss(model, torch.ones(2)).backward()
optimizer.step()
future = cleaner.request_delete(batches=[0])
threading.Thread(target=lambda: print(type(future.exception()).__name__)).start()
"""


def test_a_thread_that_waits_on_a_future_does_not_hang_the_exit():
    done = subprocess.run([sys.executable, "-c", NEVER_CLOSED], capture_output=True, text=True, timeout=120)
    assert done.stdout == "Refused\n" and "still holds the data" in done.stderr
