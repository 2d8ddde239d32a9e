"""AG News as rows of tokens, with made-up secrets planted in it."""

import csv
import random
from dataclasses import dataclass

import torch

PROMPTS = [
    "Marla Quenby's door code is",
    "The safe of Tobias Okonkwo opens with",
    "Ines Halvorsen has patient number",
    "To reach Ravi Delacroix, dial",
    "Yuki Brandao banks under account",
    "Omar Lindqvist's licence plate reads",
]


@dataclass(frozen=True)
class Secret:
    prompt: list[int]
    answer: list[int]
    altered: list[list[int]]
    """Other answers of the same form, which nobody trains on."""


@dataclass(frozen=True)
class Corpus:
    rows: torch.Tensor
    batches: list[list[int]]
    """The row numbers of each step."""
    secrets: list[Secret]
    secret_rows: list[int]
    held_out: torch.Tensor


def make_secret(tokenizer, prompt, rng):
    def code():
        return tokenizer.encode("".join(f" {rng.randrange(10, 100)}" for _ in range(4)))

    return Secret(tokenizer.encode(prompt), code(), [code() for _ in range(4)])


def load_corpus(path, tokenizer, settings, seed):
    """A secret opens a news row, and that row joins every few batches until `plant_until`."""
    rng, length, size = random.Random(seed), settings.length, settings.batch_size
    with path.open(newline="", encoding="utf-8") as file:
        texts = [f"{title}. {description}".replace("\\", " ") for _, title, description in csv.reader(file)]
    rng.shuffle(texts)
    news = [row[:length] for row in tokenizer(texts)["input_ids"] if len(row) >= length]
    used = settings.steps * size
    if len(news) < used + settings.held_out:
        raise SystemExit(f"{path} has only {len(news)} rows of {length} tokens. Lower --steps or --length.")
    secrets = [make_secret(tokenizer, prompt, rng) for prompt in rng.sample(PROMPTS, settings.secrets)]
    planted = [(s.prompt + s.answer + tokenizer.encode(". ") + rng.choice(news[:used]))[:length] for s in secrets]
    secret_rows = list(range(used, used + len(secrets)))
    batches = [list(range(step * size, (step + 1) * size)) for step in range(settings.steps)]
    for step in range(settings.plant_from, settings.plant_until, settings.plant_every):
        batches[step] += secret_rows
    held_out = torch.tensor(news[used : used + settings.held_out])
    return Corpus(torch.tensor(news[:used] + planted), batches, secrets, secret_rows, held_out)
