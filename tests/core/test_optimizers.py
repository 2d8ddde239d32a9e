"""Every optimiser step that is written out in this repository, against `torch.optim`."""

import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedunlearn import LMCleaner
from fedunlearn.core.optimizer_settings import Local, Server
from fedunlearn.core.optimizers import optimizer
from fedunlearn.core.schema import Schema
from fedunlearn.methods.aggregators import OPTIMISERS
from fedunlearn.methods.lmcleaner.server_rows import ServerRows
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.methods.purge.settings import PurgeSettings
from fedunlearn.models.building import BUILT_IN, build, build_to_train
from fedunlearn.settings.definition import Settings

KINDS = {
    "sgd": (torch.optim.SGD, {"optimizer": "sgd"}),
    "momentum": (torch.optim.SGD, {"optimizer": "sgd", "momentum": 0.9}),
    "adam": (torch.optim.Adam, {"optimizer": "adam"}),
    "adamw": (torch.optim.AdamW, {"optimizer": "adamw"}),
}
IMAGES = {"first": (3, 8, 8), "last": (8, 8, 3), "grey": (8, 8)}
SHAPES = IMAGES | {"flat": (20,), "tokens": (6,)}
TAKES = {"mlp": SHAPES, "text": ["tokens"], "transformer": ["tokens"]}
MODELS = [(name, layout) for name in BUILT_IN for layout in TAKES.get(name, IMAGES)] + [("einsum", "flat")]


class Einsum(nn.Module):
    """The gradient of `weight` comes out transposed, and that of `shift` expanded. Two layers share a weight."""

    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(3, 20)), nn.Parameter(torch.randn(4, 5))
        self.head, self.tied = nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.head.weight

    def forward(self, x):
        return self.tied(self.head(torch.einsum("bi,oi->bo", x, self.weight) / 5 + self.shift.sum() / 20))


@pytest.fixture(autouse=True)
def _einsum(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "einsum", lambda _: Einsum())


def make(name, layout):
    return build(name, schema(name, layout), Path(), 0).train()


def both(kind, ours, theirs, lr=0.01, decay=0.1):
    stock, options = KINDS[kind]
    update = optimizer(ours, Local.model_validate(options | {"lr": lr, "weight-decay": decay}))
    extra = {key: value for key, value in options.items() if key != "optimizer"}
    return update, stock(theirs, lr=lr, weight_decay=decay, **extra)


def step(stock, gradients):
    for parameter, gradient in zip(stock.param_groups[0]["params"], gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.to_dense().clone()
    stock.step()


def schema(name, layout):
    kind, task = "integer" if layout == "tokens" else "float", "segmentation" if name == "unet" else "classification"
    return Schema(classes=(0, 1, 2), shape=SHAPES[layout], kind=kind, task=task)


def batches(layout, count=3):
    torch.manual_seed(0)
    shape = (count, 6, *SHAPES[layout])
    return [
        (x, torch.arange(6) % 3) for x in (torch.randint(1, 99, shape) if layout == "tokens" else torch.rand(shape))
    ]


def loss(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.mean((2, 3)) if logits.ndim == 4 else logits, batch[1])


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels last": lambda t: t.clone(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
}
GRADIENTS = LAYOUTS | {
    "expanded": lambda t: t[:1, :, :1].expand_as(t),
    "overlapping": lambda t: t.as_strided(t.shape, (1, 1, 1, 1)),
    "sparse": lambda t: (t * (t > 0)).to_sparse(),
}


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_layout_of_parameter_and_gradient_moves_as_in_torch(kind, layout, decay):
    torch.manual_seed(0)
    theirs = list(torch.randn(len(GRADIENTS), 2, 3, 4, 5))
    ours = [LAYOUTS[layout](tensor) for tensor in theirs]
    update, stock = both(kind, ours, theirs, decay=decay)
    for number in range(6):
        gradients = [lay_out(torch.randn(2, 3, 4, 5)) for lay_out in GRADIENTS.values()]
        gradients = [None if number == 4 or (i + number) % 4 == 0 else g for i, g in enumerate(gradients)]
        step(stock, gradients)
        update(gradients)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("kind", KINDS)
def test_other_types_move_as_in_torch_beside_float32(kind, dtype):
    torch.manual_seed(0)
    ours = [torch.randn(7, 9, dtype=dtype) / 8, torch.randn(7, 9)]
    theirs = [tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True) for tensor in ours]
    update, stock = both(kind, ours, theirs, lr=0.1)
    for _ in range(3):
        gradients = [torch.randn(9, 7, dtype=tensor.dtype).T for tensor in ours]
        step(stock, [gradient.to(tensor.dtype) for gradient, tensor in zip(gradients, theirs, strict=True)])
        update(gradients)
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.to(other.dtype), other, rtol=0, atol=8 * torch.finfo(mine.dtype).eps)


@pytest.mark.parametrize(("name", "layout"), MODELS)
def test_local_training_of_each_model_moves_as_in_torch(name, layout):
    """Both get the same gradients, since Adam would blow up the last bits in which two runs differ."""
    start = make(name, layout)
    for kind in KINDS:
        model = copy.deepcopy(start)
        ours, theirs = list(model.parameters()), [p.detach().clone() for p in model.parameters()]
        update, stock = both(kind, ours, theirs, decay=0.1 * (kind != "adam"))
        for batch in batches(layout):
            gradients = torch.autograd.grad(loss(model, batch), ours, allow_unused=True)
            step(stock, gradients)
            update(gradients)
        torch.testing.assert_close([p.detach() for p in ours], theirs, msg=lambda text, kind=kind: f"{kind}: {text}")


@pytest.mark.parametrize(("name", "layout"), MODELS)
def test_the_step_librarys_replay_of_each_model_is_torchs_own_training(name, layout):
    def train(without):
        model = make(name, layout)
        stock = torch.optim.AdamW(model.parameters(), lr=0.01, fused=layout != "first")
        cleaner = LMCleaner(model, stock, loss, window=3)
        for number, batch in list(enumerate(batches(layout)))[without:]:
            torch.manual_seed(number)
            cleaner.register_step(batch)
            stock.zero_grad()
            loss(model, batch).backward()
            stock.step()
        return model, cleaner

    (model, cleaner), (never, _) = train(without=0), train(without=1)
    cleaner.request_delete(batches=[0])
    assert cleaner.apply_unlearn().guarantee == "exact"
    torch.testing.assert_close(model.state_dict(), never.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "layout"), [pair for pair in MODELS if pair[0] != "unet"])  # PURGE needs classes
def test_a_purge_learner_of_each_model_moves_as_torchs_adam(name, layout):
    config = SimpleNamespace(settings=Settings(), data=schema(name, layout), home=Path())
    learner = Learner(
        partial(build_to_train, config, name), config.data.shape, PurgeSettings(**{"teacher-lr": 0.01}), 0, "teacher", 0
    )
    ours = list(learner.model.parameters())
    theirs, seen = [p.detach().clone() for p in ours], [[] for _ in ours]
    for parameter, gradients in zip(ours, seen, strict=True):
        parameter.register_hook(lambda gradient, gradients=gradients: gradients.append(gradient.clone()))
    learner.fit(0, 3, *batches(layout)[0], np.arange(6, dtype=np.uint64), lambda logits: logits)
    stock = torch.optim.Adam(theirs)
    for epoch, gradients in enumerate(zip(*seen, strict=True)):
        stock.param_groups[0]["lr"] = 0.01 * (1 - epoch / 3)
        step(stock, gradients)
    torch.testing.assert_close([p.detach() for p in ours], theirs)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_server_optimiser_is_torchs_on_the_negated_change(name):
    """Flower's FedAdam counts one step ahead and adds `tau` before it corrects the bias, so torch is set likewise."""
    torch.manual_seed(0)
    server, ours, theirs, state = Server(lr=0.1), torch.zeros(9).double(), torch.zeros(9).double(), {}
    stock = torch.optim.SGD([theirs], lr=server.lr, momentum=server.momentum)
    if name == "fedadam":
        stock = torch.optim.Adam([theirs], lr=server.lr, betas=(server.momentum, server.beta2))
        step(stock, [torch.zeros_like(theirs)])
    for count, change in enumerate(torch.randn(5, 9).double(), 2):
        stock.param_groups[0]["eps"] = server.tau / (1 - server.beta2**count) ** 0.5
        step(stock, [-change])
        move, state = OPTIMISERS[name](change, state, server)
        ours += move
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_response_from_server_rows_is_torchs_sgd_on_a_quadratic(momentum, monkeypatch):
    torch.manual_seed(0)
    hessian, v = torch.randn(5, 9).cov(), torch.randn(5)
    local = Local.model_validate({"momentum": momentum, "weight-decay": 0.1, "batch-size": 2, "epochs": 2})
    log = SimpleNamespace(cohort=lambda _: {"a": SimpleNamespace(rows=5)}, layout=SimpleNamespace(weights_size=5))
    monkeypatch.setattr(ServerRows, "_product", lambda *_: hessian.mv)
    theirs = v.clone()
    stock = torch.optim.SGD([theirs], lr=local.lr, momentum=momentum, weight_decay=0.1)
    for _ in range(6):
        step(stock, [hessian @ theirs])
    torch.testing.assert_close(v + ServerRows(log, {"a"}, None, None, None, local, None).during(range(1))(1)(v), theirs)
