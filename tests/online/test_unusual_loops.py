"""A replay is called exact only where it gives what the same loop gives without the data."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import nn

from fedunlearn.errors import Refused
from fedunlearn.online import LMCleaner

OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "fused": partial(torch.optim.AdamW, lr=0.01, fused=True),
}


@dataclass
class Run:
    """`body(run, step)` is one turn of the user's loop. `without` names the batches that it never sees."""

    body: object
    kind: str = "momentum"
    without: tuple = ()
    logged: bool = True
    spoiled: dict = field(default_factory=dict)
    """Factors for the loss of some batches."""
    scaling: dict = field(default_factory=dict)
    half: bool = False
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        torch.manual_seed(0)
        self.x, self.step = torch.randn(40, 8, 4), 0
        self.model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
        self.optimizer = OPTIMIZERS[self.kind](self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", **self.scaling)
        options = {"window": 30, "snapshot_every": 4}
        if self.logged:
            self.cleaner = LMCleaner(self.model, self.optimizer, self.loss, **options | self.options)

    def loss(self, model, batch):
        with torch.autocast("cpu", torch.float16, enabled=self.half):
            output = model(batch["x"])[:, 0]
        return (output.float() - batch["x"].sum(1).sin()).square().mean() * batch["factor"]

    def forward(self, number):
        batch = {"x": self.x[number], "factor": self.spoiled.get(number, 1.0)}
        if self.logged:
            self.cleaner.register_step(batch, batch_id=number)
        return self.loss(self.model, batch)

    def clip(self):
        if self.logged:
            self.cleaner.clip_grad_norm_(0.5)
        else:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def train(self, steps=10):
        for step in range(self.step, self.step + steps):
            if step not in self.without:
                self.body(self, step)
        self.step += steps
        return self

    def delete(self, *batches, **options):
        self.cleaner.request_delete(batches=batches)
        return self.cleaner.apply_unlearn(**options)

    def equals(self, other):
        theirs = other.model.state_dict()
        return all(torch.equal(tensor, theirs[name]) for name, tensor in self.model.state_dict().items())


def outcome(body, target, *arguments, batches=None, **options):
    """The audit, and whether the model is that of the same loop with no cleaner and no target."""
    run, never = Run(body, *arguments, **options), Run(body, *arguments, without=[target], logged=False, **options)
    audit = run.train().delete(*batches or [target])
    return audit, run.equals(never.train())


def assert_exact(*arguments, **options):
    audit, same = outcome(*arguments, **options)
    assert (audit.guarantee, audit.doubts, same) == ("exact", (), True)


def assert_doubted(said, *arguments, **options):
    audit, same = outcome(*arguments, **options)
    assert audit.guarantee == "approximate" and audit.bound > 0 and said in " ".join(audit.doubts)
    return same


def plain(run, step, *, before=None, after=None):
    run.optimizer.zero_grad()
    run.forward(step).backward()
    if before:
        before(run, step)
    run.optimizer.step()
    if after:
        after(run, step)


def scaled(run, step, *, clip=False, set_to_none=True, micro=1):
    for k in range(micro):
        loss = run.forward(step + 20 * k) / micro
        if k == 0:
            run.optimizer.zero_grad(set_to_none)
        run.scaler.scale(loss).backward()
    if clip:
        run.scaler.unscale_(run.optimizer)
        run.clip()
    run.scaler.step(run.optimizer)
    run.scaler.update()


def guarded(run, step, *, announce=False, limit=float("inf")):
    loss = run.forward(step)
    if loss < limit:
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()
    elif announce and run.logged:
        run.cleaner.discard_step()


INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("overflows", [[], [0], [4, 5], [9]])
@pytest.mark.parametrize(
    "habits", [{}, {"clip": True, "set_to_none": False}, {"micro": 2, "clip": True}, {"micro": 2, "set_to_none": False}]
)
def test_a_step_that_grad_scaler_skipped_is_not_replayed(kind, overflows, habits):
    batches = [2, 22][: habits.get("micro", 1)]
    assert_exact(partial(scaled, **habits), 2, kind, batches=batches, spoiled=dict.fromkeys(overflows, INF))


@pytest.mark.parametrize("kind", ["adamw", "fused"])
def test_skipped_steps_change_no_bit_of_training_and_are_not_counted(kind):
    run, unlogged = (Run(scaled, kind, logged=flag, spoiled={3: INF}).train() for flag in (True, False))
    assert run.equals(unlogged) and run.cleaner.step == 9


@pytest.mark.parametrize("kind", ["adamw", "fused"])
def test_half_precision_is_replayed_at_the_loss_scale_that_it_had(kind):
    """The gradients are so small that they underflow without the scale."""
    assert_exact(scaled, 2, kind, half=True, spoiled=dict.fromkeys(range(10), 1e-6) | {6: 1e3})


@pytest.mark.parametrize("kind", ["adamw", "fused"])
@pytest.mark.parametrize("scaling", [{"init_scale": 2.0**19}, {"init_scale": 2.0**14, "growth_interval": 2}])
@pytest.mark.parametrize("announce", [False, True])
def test_a_deletion_that_moves_the_scalers_overflows_is_not_called_exact(kind, scaling, announce):
    def body(run, step):
        scaled(run, step)
        if announce and run.logged:
            run.cleaner.discard_step()  # it does nothing after a step that was taken

    found = [outcome(body, target, kind, half=True, scaling=scaling) for target in range(9)]
    assert not all(same for _, same in found)
    assert all(same for audit, same in found if audit.guarantee == "exact")


def test_a_step_that_overflows_only_without_the_data_is_reported():
    def loss(model, x):
        with torch.autocast("cpu", torch.float16):
            return model(x).float().mean()

    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=2.0**15)
    optimizer = torch.optim.SGD(model.parameters())
    cleaner = LMCleaner(model, optimizer, loss, window=5)
    cleaner.register_step(x := torch.tensor([[3.0], [-2.0]]), sample_ids=["large", "cancels it"])
    scaler.scale(loss(model, x)).backward()
    scaler.step(optimizer)
    cleaner.request_delete(samples=["cancels it"])
    assert cleaner.apply_unlearn().doubts == ("Step 0 overflows without the data, so the loop would have skipped it.",)
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("announce", [False, True])
@pytest.mark.parametrize(("target", "bad"), [(2, [5]), (2, [0, 3, 4]), (2, [9]), (5, [5]), (9, [9]), (4, [3])])
def test_a_batch_with_a_nan_loss_is_not_replayed_and_can_itself_be_deleted(target, bad, announce):
    assert_exact(partial(guarded, announce=announce), target, spoiled=dict.fromkeys(bad, NAN))


@pytest.mark.parametrize("bad", [4, 24])
def test_a_micro_batch_that_was_passed_over_leaves_the_others_their_weight(bad):
    def body(run, step):
        run.optimizer.zero_grad()
        for number in (step, step + 20):
            if (loss := run.forward(number)).isfinite():
                (loss / 2).backward()
        run.optimizer.step()

    assert_exact(body, 2, batches=[2, 22], spoiled={bad: NAN})


@pytest.mark.parametrize("bad", [5, 9])
def test_a_batch_on_which_the_loss_raised_does_not_stop_a_deletion(bad):
    def body(run, step):
        with suppress(TypeError):
            plain(run, step)

    assert_exact(body, 2, spoiled={bad: None})


def test_a_step_with_no_gradient_is_no_step():
    def body(run, step):
        run.optimizer.zero_grad()
        if (loss := run.forward(step)).isfinite():
            loss.backward()
        run.optimizer.step()

    assert_exact(body, 2, spoiled={5: NAN})


def test_losses_that_share_a_backward_pass_all_count_and_are_looked_into_once():
    def body(run, step):
        run.optimizer.zero_grad()
        ((run.forward(step) + run.forward(step + 20)) / 2).backward()
        run.optimizer.step()

    assert_exact(body, 2, batches=[2, 22])
    run, passes = Run(body).train(1), []
    run.model.register_forward_hook(lambda *_: passes.append(1))
    run.train(5)
    assert len(passes) == 10


def test_a_skip_that_depends_on_the_weights_is_repeated_but_not_called_exact():
    assert assert_doubted("skipped batches before step 5", partial(guarded, limit=20), 2, spoiled={5: 1e3})
    assert_exact(partial(guarded, limit=20), 7, spoiled={5: 1e3})
    assert_exact(partial(guarded, limit=20, announce=True), 2, spoiled={5: 1e3})


@pytest.mark.parametrize("announce", [False, True])
def test_steps_that_were_skipped_because_of_the_deleted_batch_are_not_called_exact(announce):
    assert not assert_doubted("skipped", partial(guarded, announce=announce), 5, spoiled={5: 1e25})


@pytest.mark.parametrize("method", ["replay", "correct"])
def test_skips_survive_a_checkpoint_and_an_earlier_deletion(method):
    options = {"spoiled": {4: INF, 9: INF}, "options": {"method": method, "mode": "exact"}}
    run, resumed = Run(scaled, **options).train(), Run(scaled, **options)
    run.delete(6)
    parts = ["model", "optimizer", "scaler", "cleaner"]
    torch.save({part: getattr(run, part).state_dict() for part in parts}, file := io.BytesIO())
    for part, state in torch.load(io.BytesIO(file.getvalue()), weights_only=True).items():
        getattr(resumed, part).load_state_dict(state)
    resumed.step = 10
    assert resumed.train(3).delete(2, method="replay").guarantee == "exact"
    assert resumed.equals(Run(scaled, without=[2, 6], logged=False, **options).train(13))


def test_a_request_is_served_at_close_after_a_last_step_that_was_skipped():
    run = Run(scaled, spoiled={9: INF}).train()
    future = run.cleaner.request_delete(batches=[2])
    run.cleaner.close()
    assert future.result(0).guarantee == "exact"
    assert run.equals(Run(scaled, without=[2], logged=False, spoiled={9: INF}).train())


def test_a_step_that_is_really_under_way_is_not_taken_for_a_skip():
    run = Run(plain).train(3)
    loss = run.forward(3)
    for proceed in (run.optimizer.zero_grad, loss.backward):
        proceed()
        with pytest.raises(Refused, match="under way"):
            run.cleaner.state_dict()


def at(number, change):
    return lambda run, step: change(run) if step == number else None


@pytest.mark.parametrize("storage", ["full", "int8"])
@pytest.mark.parametrize("step", [3, 5, 9])
@pytest.mark.parametrize(
    ("where", "change"),
    [
        ("before", lambda run: run.model[3].weight.grad.mul_(0.97)),
        ("before", lambda run: nn.utils.clip_grad_value_(run.model.parameters(), 0.01)),
        ("before", lambda run: setattr(run.model[3].bias, "grad", None)),
        ("after", lambda run: run.model[0].weight.data.mul_(0.999)),
        ("after", lambda run: run.optimizer.state.clear()),
        ("after", lambda run: run.model(run.x[30])),
    ],
    ids=["shrunk", "clipped", "frozen", "decayed", "restarted", "validated in training mode"],
)
def test_one_step_that_the_loop_did_differently_is_never_called_exact(where, change, step, storage):
    run = Run(partial(plain, **{where: at(step, change)}), options={"storage": storage}).train()
    try:
        audit = run.delete(2)
    except Refused as error:
        assert "step" in str(error) and not run.cleaner.audits
    else:
        assert audit.guarantee == "approximate" and audit.doubts


@pytest.mark.parametrize("method", ["replay", "correct"])
def test_a_doubt_outlives_the_rewriting_of_the_log(method):
    run = Run(partial(plain, before=at(5, lambda run: run.model[3].weight.grad.mul_(0.97)))).train()
    assert "step 5" in run.delete(3, method=method).doubts[0]
    assert run.delete(2).guarantee == "approximate"
    assert run.train(8).delete(15).guarantee == "exact"


def test_a_schedule_that_follows_the_loss_is_not_called_exact_even_once_it_is_gone():
    def train(**options):
        run = Run(None, spoiled={2: 0.0}, **options)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer, patience=1)
        run.body = partial(plain, after=lambda run, _: schedule.step(run.model[3].bias.grad.abs().item()))
        run.train().body = None
        return run

    run = train()
    assert "ReduceLROnPlateau" in run.delete(2).doubts[0]
    assert not run.equals(train(without=[2], logged=False))


@pytest.mark.parametrize("through_cleaner", [False, True])
def test_clipping_that_would_act_only_without_the_data_is_replayed_or_not_called_exact(through_cleaner):
    def loss(model, x):
        return model(x).mean()

    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    cleaner, start = LMCleaner(model, optimizer, loss, window=5), model.weight.item()
    cleaner.register_step(x := torch.tensor([[3.0], [-2.0]]), sample_ids=["large", "cancels it"])
    loss(model, x).backward()
    (cleaner.clip_grad_norm_ if through_cleaner else partial(nn.utils.clip_grad_norm_, model.parameters()))(1.0)
    optimizer.step()
    cleaner.request_delete(samples=["cancels it"])
    exact = cleaner.apply_unlearn().guarantee == "exact"
    assert exact == (model.weight.item() == pytest.approx(start - 1, abs=1e-5)) == through_cleaner


@pytest.mark.parametrize("method", ["replay", "correct"])
def test_a_batch_can_be_deleted_before_any_step_was_taken(method):
    run = Run(scaled, spoiled={0: INF}).train(1)
    run.delete(0, method=method)
    assert run.equals(Run(scaled, logged=False)) and run.cleaner.state_dict()["skipped"] == []


def test_a_head_that_only_the_deleted_batch_reached_is_not_called_exact():
    def loss(model, batch):
        return model[batch["head"]](batch["x"]).square().mean()

    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    optimizer = torch.optim.AdamW(model.parameters())
    cleaner = LMCleaner(model, optimizer, loss, window=5)
    for _ in range(3):
        optimizer.zero_grad()
        for head in (0, 1):
            cleaner.register_step(batch := {"head": head, "x": torch.randn(3, 2)}, weight=1)
            loss(model, batch).backward()
        optimizer.step()
    cleaner.request_delete(batches=[3])
    assert cleaner.apply_unlearn().doubts == ("Step 1 reaches other parameters than the optimiser moved then.",)
