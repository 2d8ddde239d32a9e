"""What logging adds to a training step, and how memory behaves once the window is full.

    python benchmarks/steps_logging.py [--device cuda --batch-size 512]

A loop with a cleaner and one without take turns, so that both meet the same load on the machine.
"""

import argparse
import resource
import time
from statistics import median

import torch
from torch import nn

from fedunlearn import LMCleaner

WINDOW, TURN = 100, 50


def mlp(rows):
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), torch.randn(rows, 784)


def cnn(rows):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2), nn.BatchNorm2d(outputs), nn.ReLU()

    model = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 64), nn.Flatten(), nn.LazyLinear(10))
    model(images := torch.randn(rows, 3, 32, 32))
    return model, images


def transformer(rows):
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(2000, 64), *layers, nn.Flatten(), nn.Linear(16 * 64, 10))
    return model, torch.randint(2000, (rows, 16))


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Loop:
    def __init__(self, build, optimizer, options, *, logged):
        torch.manual_seed(0)
        model, x = build(options.batch_size)
        self.model, self.cuda = model.to(options.device), options.device == "cuda"
        self.batch = x.to(options.device), torch.randint(10, (len(x),), device=options.device)
        # A tiny rate: fitting the one batch would fill the gradient with denormal numbers, which are slow.
        self.optimizer = optimizer(model.parameters(), lr=1e-6)
        self.cleaner = None
        if logged:
            self.cleaner = LMCleaner(model, self.optimizer, loss, window=WINDOW, storage=options.storage)

    def seconds_a_step(self, steps):
        clock = time.perf_counter if self.cuda else time.process_time
        started, rows = clock(), len(self.batch[1])
        for step in range(steps):
            if self.cleaner:
                self.cleaner.register_step(self.batch, sample_ids=range(step * rows, (step + 1) * rows))
            self.optimizer.zero_grad()
            loss(self.model, self.batch).backward()
            self.optimizer.step()
        if self.cuda:
            torch.cuda.synchronize()
        return (clock() - started) / steps


def overhead(options):
    print("| model | parameters | optimiser | ms a step | logging adds |\n|---|---|---|---|---|")
    for build in (transformer, cnn, mlp):
        for optimizer in (torch.optim.AdamW, torch.optim.SGD):
            plain, logged = (Loop(build, optimizer, options, logged=flag) for flag in (False, True))
            plain.seconds_a_step(TURN)
            logged.seconds_a_step(2 * WINDOW)
            turns = [(plain.seconds_a_step(TURN), logged.seconds_a_step(TURN)) for _ in range(options.turns)]
            size = sum(parameter.numel() for parameter in plain.model.parameters())
            step, added = median(a for a, _ in turns), median(b / a - 1 for a, b in turns)
            print(f"| {build.__name__} | {size:,} | {optimizer.__name__} | {step * 1e3:.2f} | {added:.1%} |")


def memory(options):
    loop = Loop(mlp, torch.optim.AdamW, options, logged=True)
    print("| steps | log, MB | peak resident, MB |\n|---|---|---|")
    for steps in (50, 100, 200, 1000, 5000):
        while loop.cleaner.step < steps:
            loop.seconds_a_step(TURN)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"| {steps} | {loop.cleaner.nbytes / 1e6:.0f} | {peak:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--storage", default="full")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    memory(options)
    print()
    overhead(options)


if __name__ == "__main__":
    main()
