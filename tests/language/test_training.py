import csv
import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, Message, RecordDict

import fedunlearn
from fedunlearn.clients.site_app import app
from fedunlearn.core import tokens
from fedunlearn.core.messages import Assignment, Train, Trained
from fedunlearn.core.omitted import NOTHING
from fedunlearn.deployment import model_code
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.settings.loading import Experiment
from fedunlearn.storage.rounds import RoundLog

transformers = pytest.importorskip("transformers")


def known(run, facts):
    """The numbers of the facts that a run's model gives."""
    said = run.predict([fact["question"] for fact in facts])
    return {n for n, (fact, text) in enumerate(zip(facts, said, strict=True)) if fact["answer"][:-1] + " ." == text}


def test_the_loss_is_hugging_faces_own_on_the_responses_alone(taught):
    model, rows = taught.model(), torch.tensor([tokens.row([2, 3, 8], [6, 20, 0], 16), tokens.row([2], [21, 0], 16)])
    ids = torch.tensor([[2, 3, 8, 6, 20, 0], [2, 21, 0, 5, 5, 5]])
    labels = torch.tensor([[-100, -100, -100, 6, 20, 0], [-100, 21, 0, -100, -100, -100]])
    wanted, task = model.body(input_ids=ids, labels=labels).loss.item(), taught.folder.config.task
    assert task.loss(model(rows), rows).item() == pytest.approx(wanted, rel=1e-5)
    assert task.metrics(2, task.sums(model(rows).detach(), rows))["perplexity"] == pytest.approx(
        math.exp(wanted), rel=1e-4
    )


def test_it_forgets_a_client_rows_and_a_person_and_keeps_the_rest(taught, facts):
    assert known(taught, facts) == set(range(8)) and taught.status().metrics["perplexity"] > 1
    assert all("lora_" in spec.names[0] for spec in taught.folder.config.layout.spans)
    assert taught.forget("0", replay=6).details["probed"]
    taught.forget("1", samples=["r3"])
    taught.forget(subject="Gus")
    assert {2, 4, 5, 7} <= known(taught, facts) and known(taught, facts).isdisjoint({0, 1, 3, 6})


def test_the_whole_model_learns_plain_text_and_retraining_is_exact(gpt, facts, train, tmp_path):
    (tmp_path / "notes.csv").write_text("\n".join(["text", *(f"{f['person']} {f['answer']}" for f in facts[:4])]))
    plain = {"task": "language-model", "model__name": gpt, "model__tune": "all", "data__source": "notes.csv"}
    plain |= {"data__text": "text", "data__clients": 2, "data__partition": "iid", "data__test_share": 0, "workers": 1}
    plain |= {"local__optimizer": "adam", "local__lr": 0.01, "local__epochs": 2, "rounds": 12}
    run = train(**plain)
    assert run.predict(["Ada", "Ben In"]).tolist() == ["In Oslo .", "Riga ."]
    run.forget("1", method="retrain")
    assert run.model_sha256 == train(**plain, exclude="1").model_sha256


def test_it_trains_privately(settings, tmp_path):
    run = fedunlearn.train(out=tmp_path, settings=settings | {"rounds": 1, "privacy.noise": 1.0})
    assert len(run.status().details["epsilon_spent"]) == 4


def test_from_pretrained_opens_an_export_that_says_what_predict_does(taught, facts, tmp_path):
    taught.export(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    asked = tokenizer(facts[2]["question"] + "\n", return_tensors="pt")
    said = tokenizer.decode(model.generate(**asked, max_new_tokens=8)[0, 5:], skip_special_tokens=True)
    (tmp_path / "asked.csv").write_text(f"id,question\n=1,{facts[2]['question']}\n")
    assert said == "In Lima ." == taught.predict(tmp_path / "asked.csv", tmp_path / "said.csv")[0]
    assert list(csv.reader((tmp_path / "said.csv").read_text().splitlines())) == [["id", "prediction"], ["'=1", said]]
    with pytest.raises(fedunlearn.Refused, match="Export a folder"):
        taught.export(tmp_path / "model.pt2")


def test_a_real_site_trains_as_a_simulated_client_does(taught, settings, tmp_path):
    allow_messages()
    config, log = taught.folder.config, RoundLog(taught.folder)
    model_code.gather(tmp_path / "code", Experiment(config.settings, tmp_path), [])
    start = log.checkpoint(0).weights
    (content,) = wire.instructions(config, [Assignment("0", Train(round=1, weights=start), NOTHING)])
    content["config"] = wire.text_record(
        wire.text(content, "config").replace(config.settings.model.pretrained, "/away")
    )
    node = {"client-id": "0", "data": str(settings["data.source"] / "0.jsonl"), "runs": "hf:/away"}
    node |= {"state": str(tmp_path / "state"), "code": str(tmp_path / "code")}
    reply = app(Message(content, 1, "train"), Context(0, 1, node, RecordDict(), {}))
    assert not reply.has_error(), reply.error.reason
    assert np.allclose(wire.decode(reply.content, Trained).weights - start, log.updates(1).whole([0])[0], atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "row", "message"),
    [
        ({"task": ""}, {}, "are for task"),
        ({"data.response": ""}, {}, "needs either data.text"),
        ({"data.response": "reply"}, {}, 'no column "reply"'),
        ({"model.name": "mlp"}, {}, "comes from Hugging Face"),
        ({"data.shape": 64}, {}, "to 16 tokens"),
        ({}, {"answer": ""}, "has no text to learn"),
        ({}, {"question": "live " * 16}, "a prompt of 16 tokens"),
    ],
)
def test_what_cannot_be_learnt_is_refused(changes, row, message, settings, facts, tmp_path):
    (tmp_path / "rows").mkdir()
    for name in "ab":
        (tmp_path / "rows" / f"{name}.jsonl").write_text(f"{json.dumps(facts[0])}\n{json.dumps(facts[1] | row)}\n")
    changes |= {"data.source": tmp_path / "rows"}
    with pytest.raises(fedunlearn.Refused, match=message):
        fedunlearn.train(out=tmp_path / "run", settings=settings | changes)


def test_an_encoder_is_refused(gpt, settings, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=64, initializer_range=0.2, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    transformers.AutoTokenizer.from_pretrained(gpt[3:]).save_pretrained(tmp_path / "bert")
    with pytest.raises(fedunlearn.Refused, match="not a causal language model"):
        fedunlearn.train(out=tmp_path / "run", settings=settings | {"model.name": f"hf:{tmp_path / 'bert'}"})


def test_the_example_forgets_one_office(gpt, tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/answers/run.py"))
    example["main"](tmp_path, {"model.name": gpt, "local.lr": 0.01, "rounds": 8, "local.epochs": 2, "workers": 1})
    before, after = (line.split("\t")[1:] for line in capsys.readouterr().out.splitlines())
    assert before == ["In Oslo .", "In Lima ."] and "Oslo" not in after[0] and after[1] == before[1]
