"""An ordinary training loop, which can run with a cleaner, or without one and without some of its data."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedunlearn.online import LMCleaner

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9),
    "nesterov": lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, lr=3e-3, amsgrad=True, weight_decay=0.01),
    "adamw": lambda p: torch.optim.AdamW(p, lr=3e-3),
    "fused": lambda p: torch.optim.AdamW(p, lr=torch.tensor(3e-3), fused=True),
}


def loss(model, batch):
    return cross_entropy(model(batch["x"]), batch["y"])


class Loop:
    """Batch `i` holds the samples `8i` to `8i + 7`, and the batches come round again after an epoch."""

    def __init__(self, place, optimizer="adamw", *, layer=nn.Identity, accumulate=1, clip=None, epoch=64, **options):
        torch.manual_seed(0)
        x = torch.randn(epoch * 8, 6)
        self.x, self.y = x.to(place), (x @ torch.randn(6, 3)).argmax(1).to(place)
        self.model = nn.Sequential(nn.Linear(6, 12), layer(), nn.Tanh(), nn.Linear(12, 3)).to(place)
        first, last = self.model[:-1].parameters(), self.model[-1].parameters()
        self.optimizer = OPTIMIZERS[optimizer]([{"params": last}, {"params": first, "weight_decay": 0.02}])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.accumulate, self.clip, self.epoch, self.step, self.seeded = accumulate, clip, epoch, 0, True
        self.keep = options.pop("keep", True)
        if not self.keep:
            options["stand_ins"] = [{"x": self.x[-64:], "y": self.y[-64:]}]
        plain = options.pop("plain", False)
        settings = {"window": 40, "snapshot_every": 4} | options
        self.cleaner = None if plain else LMCleaner(self.model, self.optimizer, loss, **settings)

    def train(self, steps, *, batches=(), samples=()):
        for _ in range(steps):
            self.optimizer.zero_grad(set_to_none=False)
            numbers = [(self.step * self.accumulate + k) % self.epoch for k in range(self.accumulate)]
            if numbers := [number for number in numbers if number not in batches]:
                for number in numbers:
                    self.backward(number, [i for i in range(8 * number, 8 * number + 8) if i not in samples])
                if self.clip and self.cleaner:
                    self.cleaner.clip_grad_norm_(self.clip)
                elif self.clip:
                    nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
                self.optimizer.step()
            self.scheduler.step()
            self.step += 1
        return self

    def backward(self, number, ids):
        if self.seeded:
            torch.manual_seed(number)
        batch = {"x": self.x[ids], "y": self.y[ids]}
        if self.cleaner:
            self.cleaner.register_step(batch if self.keep else None, batch_id=number, sample_ids=ids)
        (loss(self.model, batch) / self.accumulate).backward()

    def delete(self, options=None, **request):
        self.cleaner.request_delete(**request)
        return self.cleaner.apply_unlearn(**options or {})

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def distance(self, other):
        return (self.weights() - other.weights()).norm().item()

    def equals(self, other):
        """Weights, running statistics and the optimiser's state, to the last bit."""
        mine, theirs = self.tensors(), other.tensors()
        return mine.keys() == theirs.keys() and all(torch.equal(mine[key], theirs[key]) for key in mine)

    def tensors(self):
        state = self.optimizer.state_dict()["state"]
        return self.model.state_dict() | {(i, key): value for i in state for key, value in state[i].items()}


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def loop(device):
    return lambda *args, **options: Loop(device, *args, **options)
