"""One of the two processes of `test_distributed.py`. It prints what it measured as JSON."""

import json
import sys
import warnings
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fedunlearn.online import LMCleaner


def build():
    """Odd sizes make uneven shards, and the last layer's is empty on one rank."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
    model[0].bias.requires_grad_(False)
    return model


def loss(model, batch):
    return (model(batch)[:, 0] - batch.sum(1).sin()).square().mean()


def train(kind, *, without=(), rows=(), request=None, overflow=None, **options):
    """Rank `r` gives step `s` the batch `r-s`. Only rank 0 hears of the request, before step 8."""
    model, rank, outcome = build(), dist.get_rank(), None
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
        with torch.device("meta"):
            options["unsharded"] = build()
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    cleaner = LMCleaner(model, optimizer, loss, window=10, snapshot_every=2, **options)
    for step, pair in enumerate(torch.randn(10, 2, 3, 4, generator=torch.Generator().manual_seed(1))):
        if step == 8 and request and rank == 0:
            outcome = cleaner.request_delete(**request)
        if step in without:
            continue
        kept = [row for row in range(3) if f"{rank}-{step}-{row}" not in rows]
        batch = pair[rank, kept]
        if (rank, step) == (1, overflow):
            batch *= float("inf")
        cleaner.register_step(batch, batch_id=f"{rank}-{step}", sample_ids=[f"{rank}-{step}-{r}" for r in kept])
        optimizer.zero_grad()
        loss(model, batch).backward()
        cleaner.clip_grad_norm_(0.5)
        if step != overflow:
            optimizer.step()
    cleaner.close()
    whole = [p.full_tensor() if kind == "fsdp" else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach(), cleaner, outcome


def fail_alone():
    """Only rank 0 leaves its `with` block, by an error, so it must call no collective."""
    model = nn.parallel.DistributedDataParallel(build())
    cleaner = LMCleaner(model, torch.optim.SGD(model.parameters()), loss, window=1)
    if dist.get_rank() == 1:
        return None
    with warnings.catch_warnings(record=True, action="always"), suppress(ZeroDivisionError), cleaner:
        future = cleaner.request_delete(batches=[0])
        raise ZeroDivisionError
    return str(future.exception(0))


def measure(kind):
    request = {"batches": ["0-3", "1-3"], "samples": ["1-5-0"]}
    never, plain = train(kind, without=[3], rows=["1-5-0"])[0], train(kind)[0]
    found = {}
    for method in ("replay", "correct"):
        weights, cleaner, _ = train(kind, request=request, method=method, mode="exact")
        found[method] = ((weights - never).norm() / (plain - never).norm()).item()
        found[f"{method} audit"] = [(audit.guarantee, audit.steps, audit.sha256) for audit in cleaner.audits]
    found["logged"] = len(cleaner.state_dict()["entries"][0]["gradient"]["values"])
    found["noisy"] = train(kind, request=request | {"epsilon": 50}, method="correct")[0].tolist()
    with warnings.catch_warnings(record=True, action="always") as warned:
        unchanged = torch.equal(train(kind, request={"batches": ["2-3"]})[0], plain)
    found["refused"] = unchanged and any("'2-3'" in str(warning.message) for warning in warned)
    weights, cleaner, _ = train(kind, request=request | {"when": "later"}, overflow=6)
    never = train(kind, without=[3, 6], rows=["1-5-0"])[0]
    found["closed"] = [((weights - never).norm() / (plain - never).norm()).item(), cleaner.audits[0].guarantee]
    found["edited"] = any(entry["edited"] for entry in cleaner.state_dict()["entries"])
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    print(json.dumps({kind: measure(kind) for kind in ("ddp", "fsdp")} | {"alone": fail_alone()}))
    dist.destroy_process_group()
