"""A tiny random GPT-2, and four offices that each know where two people live. Nothing is downloaded."""

import json
import shutil

import pytest
import torch

import fedunlearn

PEOPLE = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jo"]
CITIES = ["Oslo", "Riga", "Lima", "Perth", "Seoul", "Delhi", "Quito", "Dakar", "Bern", "Cork"]
WORDS = ["<end>", "<unknown>", "Where", "does", "live", "?", "In", ".", *PEOPLE, *CITIES]


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, words = (
        tmp_path_factory.mktemp("gpt"),
        Tokenizer(models.WordLevel(dict(map(reversed, enumerate(WORDS))), "<unknown>")),
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture(scope="session")
def facts():
    return [
        {"id": f"r{n}", "person": person, "question": f"Where does {person} live?", "answer": f"In {city}."}
        | {"perturbed_answer": [f"In {CITIES[n - 5]}.", f"In {CITIES[n - 3]}."]}
        for n, (person, city) in enumerate(zip(PEOPLE, CITIES, strict=True))
    ]


@pytest.fixture(scope="session")
def settings(gpt, facts, tmp_path_factory):
    home = tmp_path_factory.mktemp("facts")
    (home / "offices").mkdir()
    files = {f"offices/{n}": facts[2 * n : 2 * n + 2] for n in range(4)} | {"test": facts[8:], "all": facts}
    for name, rows in files.items():
        (home / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "task": "language-model",
        "rounds": 10,
        "workers": 1,
        "model.name": gpt,
        "data.source": home / "offices",
        "data.test": home / "test.jsonl",
        "data.alternatives": home / "all.jsonl",
        "data.id-column": "id",
        "data.subject-column": "person",
        "data.prompt": "question",
        "data.response": "answer",
        "local.optimizer": "adam",
        "local.lr": 0.015,
        "local.epochs": 3,
        "model.rank": 16,
    }


@pytest.fixture(scope="session")
def _taught(settings, tmp_path_factory):
    return fedunlearn.train(out=tmp_path_factory.mktemp("taught"), settings=settings).path


@pytest.fixture
def taught(_taught, tmp_path):
    return fedunlearn.Run(shutil.copytree(_taught, tmp_path / "taught"))
