"""Fine-tune a GPT-2 model on news that holds secrets, and delete them while training goes on.

    python examples/language_model/forget_secrets.py ag-news.csv --seeds 0 1 2

The file is AG News with no header: class, title, description. Each seed prints a JSON line for a run that
never saw the secrets, one that kept them, and one for each way of deleting them.
"""

import argparse
import copy
import json
import time
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from adapters import add_adapters, quantised
from corpus import load_corpus
from recall import likelihood, perplexity, recall
from transformers import AutoModelForCausalLM, AutoTokenizer

from fedunlearn import LMCleaner


@dataclass(frozen=True)
class Settings:
    model: str = "distilbert/distilgpt2"
    rank: int = 16
    blocks: int = 6
    lr: float = 2e-3
    steps: int = 70
    batch_size: int = 4
    length: int = 16
    secrets: int = 3
    plant_from: int = 4
    plant_until: int = 56
    plant_every: int = 2
    delete_at: int = 60
    held_out: int = 256
    relearn_steps: int = 3


METHODS = ["auto", "correct"]
"""Left to itself the cleaner replays here, which is cheaper. "correct" makes it use curvature."""


def loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


class Trainer:
    def __init__(self, settings, corpus, seed):
        torch.manual_seed(seed)
        self.corpus = corpus
        self.model = AutoModelForCausalLM.from_pretrained(settings.model).eval()  # no dropout
        add_adapters(self.model, settings.rank, settings.blocks)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=settings.lr)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0.1, settings.steps)
        self.cleaner = LMCleaner(self.model, self.optimizer, loss, window=settings.steps)

    def train(self, until, without=()):
        model, optimizer, cleaner = self.model, self.optimizer, self.cleaner
        for step in range(cleaner.step, until):
            ids = [row for row in self.corpus.batches[step] if row not in without]
            tokens, ids = cleaner.drop_deleted(self.corpus.rows[ids], ids)
            cleaner.register_step(tokens, sample_ids=ids)
            optimizer.zero_grad()
            loss(model, tokens).backward()
            cleaner.clip_grad_norm_(1.0)
            optimizer.step()
            self.scheduler.step()

    def resume_from(self, other):
        self.model.load_state_dict(other.model.state_dict())
        self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        self.scheduler.load_state_dict(other.scheduler.state_dict())
        self.cleaner.load_state_dict(other.cleaner.state_dict())


def relearned(model, rows, settings):
    """A copy after a few more steps on the secrets themselves."""
    model = copy.deepcopy(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr)
    for _ in range(settings.relearn_steps):
        optimizer.zero_grad()
        loss(model, rows).backward()
        optimizer.step()
    return model


def measure(model, corpus, settings):
    return recall(model, corpus.secrets) | {
        "perplexity": perplexity(model, corpus.held_out),
        "likelihood_8_bit": likelihood(quantised(model), corpus.secrets),
        "likelihood_relearned": likelihood(relearned(model, corpus.rows[corpus.secret_rows], settings), corpus.secrets),
    }


def experiment(path, settings, seed, methods):
    """Yield each run's name and figures, all taken at the end of training."""
    corpus = load_corpus(path, AutoTokenizer.from_pretrained(settings.model), settings, seed)
    never = Trainer(settings, corpus, seed)
    never.train(settings.steps, without=corpus.secret_rows)
    yield "never", measure(never.model, corpus, settings)

    kept = Trainer(settings, corpus, seed)
    kept.train(settings.delete_at)
    for method in methods:
        run = Trainer(settings, corpus, seed)
        run.resume_from(kept)
        started = time.process_time()
        run.cleaner.request_delete(samples=corpus.secret_rows)
        audit = run.cleaner.apply_unlearn(method=method)
        cost = {
            "seconds": time.process_time() - started,
            "method": audit.method,
            "gradients": audit.gradient_calls,
            "products": audit.curvature_calls,
        }
        run.train(settings.steps)
        yield method, measure(run.model, corpus, settings) | cost
    kept.train(settings.steps)
    yield "kept", measure(kept.model, corpus, settings)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    for field in fields(Settings):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    options = parser.parse_args(arguments)
    if not options.csv.is_file():
        parser.error(f"there is no file {options.csv}")
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    if not 0 <= settings.plant_from < settings.plant_until <= settings.delete_at <= settings.steps:
        parser.error("the steps must be in order: --plant-from < --plant-until <= --delete-at <= --steps")
    for seed in options.seeds:
        runs = dict(experiment(options.csv, settings, seed, options.methods))
        never, kept = runs["never"], runs["kept"]
        for name, figures in runs.items():
            against_never = {
                "gap_left": abs(
                    (figures["likelihood"] - never["likelihood"]) / (kept["likelihood"] - never["likelihood"])
                ),
                "perplexity_change": figures["perplexity"] / never["perplexity"] - 1,
            }
            print(json.dumps({"seed": seed, "run": name} | figures | against_never), flush=True)


if __name__ == "__main__":
    main()
