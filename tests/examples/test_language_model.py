"""The example from end to end, on a tiny GPT-2 that starts from random weights."""

import json
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def test_secrets_are_learned_and_then_deleted(shared_data, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples" / "language_model")
    import forget_secrets

    lines = (shared_data / "ag-news-7600.csv").read_text(encoding="utf-8").splitlines(keepends=True)[:400]
    (news := tmp_path / "news.csv").write_text("".join(lines), encoding="utf-8")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(lines, 600, show_progress=False)
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=128, n_layer=1, n_head=2, initializer_range=0.08)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    capsys.readouterr()

    options = "--length 34 --batch-size 1 --secrets 2 --held-out 16 --lr 0.005 --rank 64"
    forget_secrets.main([str(news), "--model", str(tmp_path), *options.split()])
    runs = {line["run"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}
    never, kept, replayed, corrected = (runs[name] for name in ("never", "kept", "auto", "correct"))

    assert (kept["decoded"], never["decoded"], corrected["decoded"]) == (2, 0, 0)
    assert kept["extraction"] > 0.5 > corrected["extraction"]
    assert kept["truth_ratio"] < 0.1 * corrected["truth_ratio"]
    assert replayed["method"] == "replay" and all(replayed[key] == never[key] for key in never.keys() - {"run"})
    assert corrected["method"] == "correct" and corrected["gap_left"] < 0.1
    assert corrected["likelihood_8_bit"] != corrected["likelihood"] < corrected["likelihood_relearned"]
