"""Erasure against `retrain`: LeNet, all of MNIST, 10 clients, 30 rounds. Seconds, from request to receipt."""

import shutil

from workloads import timed

import fedunlearn


def measure(mnist, scratch):
    settings = {"data.source": str(mnist), "model.name": "lenet", "scenario.name": "backdoor"}
    run, seconds = fedunlearn.train(out=scratch / "run", settings=settings), {}
    for name, options in {"retrain": {"method": "retrain"}, "server only": {"replay": 0}, "default": {}}.items():
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / name))
        seconds[name] = timed(copy.forget, "3", **options)
        work, ratio = copy.status().requests[0].client_work, seconds["retrain"] / seconds[name]
        print(f"{name}: {seconds[name]:.2f} s and {work:.0%} of the work: {ratio:.1f} times", flush=True)
