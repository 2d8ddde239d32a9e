import io
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from fedunlearn.errors import Refused
from fedunlearn.online import LMCleaner


def noisy():
    return nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.3))


def squares(model, batch):
    return model(batch).square().mean()


def linear(optimizer=torch.optim.SGD, loss=squares, **options):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = optimizer(model.parameters(), lr=0.1)
    return model, optimizer, LMCleaner(model, optimizer, loss, **{"window": 10} | options)


@pytest.mark.parametrize("storage", ["full", "int8"])
@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw"])
def test_with_no_request_training_keeps_every_bit(loop, optimizer, storage):
    runs = []
    for plain in (True, False):
        run = loop(optimizer, layer=noisy, accumulate=2, clip=0.5, window=5, storage=storage, plain=plain)
        run.seeded = False
        runs.append((run.train(15), torch.get_rng_state()))
    assert runs[0][0].equals(runs[1][0])
    assert torch.equal(runs[0][1], runs[1][1])


def test_memory_stops_growing_once_the_window_is_full(loop):
    run = loop(window=8)
    sizes = [run.train(1).cleaner.nbytes for _ in range(60)]
    assert sizes[0] < max(sizes[:24]) == max(sizes)
    assert len(run.cleaner.state_dict()["entries"]) == 8 + 4


def test_rounded_storage_is_smaller_except_for_chosen_steps():
    def logged(storage, full_precision=False):
        model = nn.Linear(64, 64, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        cleaner = LMCleaner(model, optimizer, squares, window=2, storage=storage)
        cleaner.register_step(batch := torch.ones(1, 64), full_precision=full_precision)
        squares(model, batch).backward()
        optimizer.step()
        return cleaner.nbytes / 4096 - 4  # less the snapshot

    assert [logged("full"), logged("bfloat16"), logged("int8"), logged("int8", True)] == [4, 2, 1.0625, 4]


@pytest.mark.parametrize("method", ["replay", "correct"])
def test_a_run_resumed_from_a_checkpoint_ends_with_the_same_bits(loop, method):
    options = {"layer": noisy, "clip": 0.5, "window": 12, "storage": "int8", "method": method}
    unbroken, resumed, parts = (
        loop(**options).train(20),
        loop(**options),
        ["model", "optimizer", "scheduler", "cleaner"],
    )
    unbroken.delete(batches=[17])
    unbroken.cleaner.request_delete(samples=[8 * 12], when="later")
    torch.save({part: getattr(unbroken, part).state_dict() for part in parts}, file := io.BytesIO())
    for part, state in torch.load(io.BytesIO(file.getvalue()), weights_only=True).items():
        getattr(resumed, part).load_state_dict(state)
    resumed.step = 20
    assert resumed.train(6).equals(unbroken.train(6))
    assert resumed.cleaner.audits == unbroken.cleaner.audits
    assert (resumed.cleaner.deleted_batches, resumed.cleaner.deleted_samples) == ({17}, {96})
    with pytest.raises(Refused, match="window=26"):
        resumed.cleaner.request_delete(batches=[0])


def test_a_state_that_does_not_fit_or_would_undo_a_deletion_is_refused(loop):
    run = loop().train(3)
    state = run.cleaner.state_dict()
    with pytest.raises(Refused, match="optimiser = AdamW"):
        loop("sgd").cleaner.load_state_dict(state)
    with pytest.raises(Refused, match="format is 2"):
        loop().cleaner.load_state_dict(state | {"format": 2})
    run.delete(batches=[1])
    with pytest.raises(Refused, match="bring the data back"):
        run.cleaner.load_state_dict(state)


def test_hooks_run_around_each_step_and_on_each_request(loop):
    run, seen = loop(), []
    run.cleaner.hooks.before_step.append(lambda step: seen.append(("before", step)))
    run.cleaner.hooks.after_step.append(lambda step: seen.append(("after", step, len(run.cleaner.audits))))
    run.cleaner.hooks.on_delete_request.append(lambda request: seen.append(request.batches))
    run.train(1).cleaner.request_delete(batches=0)
    run.train(1)
    assert seen == [("before", 0), ("after", 0, 0), (0,), ("before", 1), ("after", 1, 1)]


@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, torch.optim.LBFGS, type("Mine", (torch.optim.SGD,), {})])
def test_an_unsupported_optimiser_is_refused_by_name(optimizer):
    with pytest.raises(Refused, match=optimizer.__name__):
        linear(optimizer)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"window": 0}, "window"),
        ({"horizon": -1}, "horizon"),
        ({"horizn": 5}, 'mean "horizon"'),
        ({"mode": "fisher"}, "ggn, diag"),
        ({"method": "replai"}, 'mean "replay"'),
        ({"storage": "int4"}, "int8"),
        ({"tolerance": float("nan")}, "tolerance"),
    ],
)
def test_a_bad_setting_is_refused(options, said):
    with pytest.raises(Refused, match=said):
        linear(**options)


def test_half_precision_and_foreign_parameters_are_refused():
    model = nn.Linear(2, 1).bfloat16()
    with pytest.raises(Refused, match="autocast"):
        LMCleaner(model, torch.optim.SGD(model.parameters()), squares, window=1)
    with pytest.raises(Refused, match="only this model's"):
        LMCleaner(nn.Linear(2, 1), torch.optim.SGD(model.parameters()), squares, window=1)


@pytest.mark.parametrize(
    ("batch", "options", "said"),
    [
        (torch.ones(3, 2), {"sample_ids": [1, 2]}, "one id a row"),
        (torch.ones(1, 2), {"sample_ids": [0.5]}, "integer or a string"),
        (torch.ones(1, 2), {"weight": 0}, "weight"),
        (np.ones((1, 2)), {}, "ndarray"),
        (None, {}, "stand_ins"),
    ],
)
def test_a_bad_batch_is_refused(batch, options, said):
    with pytest.raises(Refused, match=said):
        linear()[2].register_step(batch, **options)


def test_a_step_that_cannot_be_logged_is_refused_before_it_moves_the_weights():
    model, optimizer, cleaner = linear()
    before, batch = model.weight.clone(), torch.ones(1, 2)
    (2 * squares(model, batch)).backward()
    with pytest.raises(Refused, match="register_step"):
        optimizer.step()
    cleaner.register_step(batch)
    with pytest.raises(Refused, match="closure"):
        optimizer.step(lambda: None)
    with pytest.raises(Refused, match="differ by 50%"):
        optimizer.step()
    cleaner.discard_step()
    cleaner.register_step(batch, weight=2)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(Refused, match="added or unfrozen"):
        optimizer.step()
    assert torch.equal(model.weight, before)
    cleaner.close()
    optimizer.step()
    assert not torch.equal(model.weight, before)
    with pytest.raises(Refused, match="closed"):
        cleaner.register_step(batch)


def test_rows_leave_any_kind_of_batch_even_if_the_loader_reuses_its_buffer():
    Pair = namedtuple("Pair", "x words")
    seen = []

    def loss(model, batch):
        seen.append((batch["pair"].x[:, 0].tolist(), batch["pair"].words))
        return squares(model, batch["pair"].x) * batch["scale"]

    model, optimizer, cleaner = linear(loss=loss)
    batch = {"pair": Pair(torch.tensor([[1.0, 0], [2, 0], [3, 0]]), ["a", "b", "c"]), "scale": torch.tensor(2)}
    cleaner.register_step(batch, sample_ids=list(torch.tensor([7, 8, 9])))
    loss(model, batch).backward()
    optimizer.step()
    batch["pair"].x.zero_()
    cleaner.request_delete(samples=np.array([8]))
    cleaner.apply_unlearn()
    assert seen[-1] == ([1, 3], ["a", "c"])
