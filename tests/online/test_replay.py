import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedunlearn.errors import Refused
from fedunlearn.online import LMCleaner

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


def noisy():
    return nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.3))


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "nesterov", "adam", "adamw", "fused"])
@pytest.mark.parametrize("target", [{"batches": [12, 13]}, {"batches": [13]}, {"samples": [3, 100]}])
def test_replay_equals_never_having_had_the_data(loop, optimizer, target):
    """With a schedule, clipping, accumulation, dropout, BatchNorm and two epochs."""
    options = {"layer": noisy, "accumulate": 2, "clip": 0.5, "epoch": 16}
    run, never = loop(optimizer, **options).train(16), loop(optimizer, plain=True, **options).train(16, **target)
    assert not run.equals(never)
    audit = run.delete(**target)
    assert run.equals(never)
    assert (audit.method, audit.guarantee, audit.bound) == ("replay", "exact", 0)
    assert run.train(3, **target).equals(never.train(3, **target))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=3),
    st.integers(1, 7),
    st.sampled_from(["full", "bfloat16", "int8"]),
)
def test_requests_at_any_place_in_the_ring_add_up_to_retraining(loop, requests, every, storage):
    run, gone = loop(window=6, snapshot_every=every, storage=storage).train(5), set()
    for steps, age in requests:
        gone.add(batch := run.train(steps).step - age)
        run.delete(batches=[batch])
    assert run.equals(loop(plain=True).train(run.step, batches=gone))


def test_deleting_the_only_step_leaves_a_new_model(loop):
    run = loop().train(1)
    run.delete(batches=[0])
    assert run.equals(loop(plain=True))


def test_replay_is_chosen_only_where_it_is_cheaper(loop):
    def method(**options):
        return loop(**options).train(32).delete(batches=[2]).method

    assert [method(horizon=10), method(horizon=9), method(keep=False)] == ["replay", "correct", "correct"]
    with pytest.raises(Refused, match="not kept"):
        method(keep=False, method="replay")


def test_a_request_leaves_the_random_state_and_the_modes_alone(loop):
    run = loop(layer=noisy).train(8)
    run.model.eval()
    torch.manual_seed(99)
    random = torch.get_rng_state()
    with torch.no_grad():
        run.delete(batches=[5])
    assert torch.equal(random, torch.get_rng_state())
    assert not any(module.training for module in run.model.modules())
    assert run.equals(loop(layer=noisy, plain=True).train(8, batches=[5]))


def test_replay_rescues_a_model_from_a_batch_of_nan(loop):
    run = loop()
    run.x[8 * 5] = float("nan")
    assert run.train(10).weights().isnan().all()
    with pytest.raises(Refused, match="not finite"):
        run.delete({"method": "correct"}, batches=[5])
    run.cleaner.apply_unlearn(method="replay")
    assert run.equals(loop(plain=True).train(10, batches=[5]))


def test_weights_changed_behind_the_optimisers_back_are_not_overwritten(loop):
    run = loop().train(6)
    run.model[0].weight.data.clamp_(-0.1, 0.1)
    with pytest.raises(Refused, match="changed outside"):
        run.delete(batches=[5])


def test_clipping_that_the_log_did_not_see_is_not_called_exact(loop):
    run = loop("sgd", clip=1.5)
    run.cleaner.clip_grad_norm_ = lambda norm: nn.utils.clip_grad_norm_(run.model.parameters(), norm)
    run.x[8 * 6 : 8 * 7] *= -20
    with pytest.raises(Refused, match=r"step 6.*clip_grad_norm_"):
        run.train(9).delete(batches=[2])
    assert loop(check=False).train(4).delete(batches=[2]).guarantee == "approximate"


@pytest.mark.parametrize("method", ["replay", "correct"])
def test_tied_frozen_sparse_and_unused_parameters(method):
    def loss(model, tokens):
        return nn.functional.cross_entropy(model(tokens), tokens.roll(1))

    def train(without=None):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 9)
        )
        model[3].weight = model[1].weight
        model[4].requires_grad_(False)
        model[4].unused = nn.Parameter(torch.ones(2))
        groups = [{"params": model[0].parameters()}, {"params": list(model.parameters())[1:], "weight_decay": 0.1}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        cleaner = LMCleaner(model, optimizer, loss, window=9, method=method)
        for step, tokens in enumerate(torch.randint(9, (8, 5))):
            if step != without:
                cleaner.register_step(tokens)
                optimizer.zero_grad()
                loss(model, tokens).backward()
                optimizer.step()
        return cleaner, lambda: nn.utils.parameters_to_vector(model.parameters())

    (cleaner, weights), (_, never) = train(), train(without=2)
    gap = (weights() - never()).norm()
    cleaner.request_delete(batches=[2])
    cleaner.apply_unlearn()
    assert (weights() - never()).norm() < gap * (1e-4 if method == "replay" else 0.2)
    assert len(cleaner.state_dict()["entries"][0]["gradient"]["values"]) == 36 + 16 + 4 + 4 + 2


@pytest.mark.parametrize("fused", [False, True])
def test_replay_keeps_every_bit_of_a_channels_last_model(fused):
    def loss(model, x):
        return model(x).square().mean()

    def train(without=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 7, 3)).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        cleaner = LMCleaner(model, optimizer, loss, window=12)
        for step, x in enumerate(torch.randn(12, 4, 3, 6, 6)):
            if step == 9 and without is None:
                cleaner.request_delete(batches=[2])
            if step != without:
                cleaner.register_step(x)
                optimizer.zero_grad()
                loss(model, x).backward()
                cleaner.clip_grad_norm_(0.01)
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(), train(without=2), rtol=0, atol=0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(16, 2, 16, activation="gelu", batch_first=True)
        self.recur = nn.GRU(16, 3, batch_first=True)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            x = self.attend(x)
        return self.recur(x.float())


@pytest.mark.parametrize(("method", "left"), [("replay", 1e-3), ("correct", 0.3)])
def test_attention_and_recurrence_under_autocast_with_the_log_on_the_cpu(device, method, left):
    def loss(model, x):
        return (model(x)[0] - x[..., :3]).square().mean()

    def train(without=None):
        torch.manual_seed(0)
        model = Reader().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        cleaner = LMCleaner(model, optimizer, loss, window=8, snapshot_every=3, device="cpu")
        for step, x in enumerate(torch.randn(8, 4, 5, 16).to(device)):
            if step != without:
                torch.manual_seed(step)
                cleaner.register_step(x)
                optimizer.zero_grad()
                loss(model, x).backward()
                optimizer.step()
        return cleaner, lambda: torch.cat([parameter.flatten() for parameter in model.parameters()])

    (cleaner, weights), (_, never) = train(), train(without=2)
    gap = (weights() - never()).norm()
    cleaner.request_delete(batches=[2])
    cleaner.apply_unlearn(method=method, mode="exact")
    assert (weights() - never()).norm() < left * gap
    assert cleaner.state_dict()["entries"][-1]["gradient"]["values"].is_cpu
