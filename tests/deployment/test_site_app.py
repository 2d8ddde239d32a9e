"""What a site will and will not do for its server."""

import pytest
import torch
from flwr.app import Context, Message, RecordDict

from fedunlearn.clients.site_app import app
from fedunlearn.core.messages import Assignment, Evaluate, Evaluated, Train, Trained
from fedunlearn.core.omitted import NOTHING
from fedunlearn.deployment import model_code
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.methods.dp_sgd import TrainedPrivately, TrainPrivately
from fedunlearn.methods.fedup.messages import Centroids, Released
from fedunlearn.methods.lmcleaner.messages import MeasureDivergence
from fedunlearn.methods.purge.messages import Teach
from fedunlearn.settings.loading import Experiment
from fedunlearn.storage.rounds import RoundLog


def instruction(run, task):
    (content,) = wire.instructions(run.folder.config, [Assignment("0", task, NOTHING)])
    return Message(content, 1, task.message_type)


@pytest.fixture
def ask(run, deal, tmp_path):
    """Gives a site one task, under a config with some text replaced."""
    allow_messages()
    deal("ann")

    def ask(task, state="state", swap=("", ""), **limits):
        node = {"client-id": "ann", "data": str(tmp_path / "data" / "ann.npz"), "state": str(tmp_path / state)}
        node |= {"code": str(tmp_path), "privacy-budget": 16.0, "privacy-delta": 1e-5}
        node |= {"privacy-epsilon": limits.get("epsilon", 8.0), "private-only": limits.get("private_only", False)}
        node |= {"runs": "mlp,tests.models:own_noise"}
        message = instruction(run, task)
        message.content["config"] = wire.text_record(wire.text(message.content, "config").replace(*swap))
        return app(message, Context(0, 1, node, RecordDict(), {}))

    return ask


@pytest.fixture
def weights(run):
    return RoundLog(run.folder).checkpoint(1).weights


def test_the_server_cannot_repeat_a_sites_noise_or_weaken_it(ask, weights):
    first, second = (wire.decode(ask(Centroids(weights=weights), state).content, Released) for state in "ab")
    assert not first.seeded and not torch.equal(first.sums, second.sums)
    assert "at most epsilon 1" in ask(Centroids(weights=weights), epsilon=1.0).error.reason


def test_a_new_run_does_not_bring_a_new_budget(ask, weights, run):
    runs = (("", ""), (run.folder.config.run, "another"))
    first, second = (wire.decode(ask(Centroids(weights=weights), swap=swap).content, Released) for swap in runs)
    assert second.spent > first.spent


def test_a_sites_own_limits_hold_for_private_training(ask, weights):
    task, lax = TrainPrivately(round=1, weights=weights, epochs=0.1), '"noise":{},"clip":1.0,"budget":999.0,"delta":0.5'
    swap = '"noise":null,"clip":1.0,"budget":16.0,"delta":0.00001', lax.format(1.0)
    trained = wire.decode(ask(task, swap=swap).content, TrainedPrivately)
    assert trained.loss is None and trained.spent > 1
    assert "at most epsilon 8" in ask(task, swap=(swap[0], lax.format(0.2))).error.reason
    assert "past its budget of 16" in ask(task.model_copy(update={"ahead": 10_000}), swap=swap).error.reason


def test_a_private_only_site_sends_nothing_of_its_rows_without_noise(ask, weights):
    plain = Train(round=1, weights=weights), MeasureDivergence(weights=weights, other=weights), Teach(x=weights)
    for task in (*plain, TrainPrivately(round=1, weights=weights)):
        assert "privacy.noise" in ask(task, private_only=True).error.reason
    assert not wire.decode(ask(Evaluate(weights=weights), private_only=True).content, Evaluated).sums.any()


def test_the_server_cannot_repeat_the_draws_of_a_sites_own_training(ask, weights):
    swap = '"train":null', '"train":"tests.models:own_noise"'
    first, second = (wire.decode(ask(Train(round=1, weights=weights), swap=swap).content, Trained) for _ in range(2))
    assert not torch.equal(first.weights, second.weights)


@pytest.mark.parametrize("setting", ['"name":"mlp"', '"teacher-models":[]', '"loss":null', '"train":null'])
def test_a_site_runs_no_code_that_its_bundle_does_not_list(ask, weights, tmp_path, setting):
    (tmp_path / "unlisted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    swap = setting, f'{setting.partition(":")[0]}:"unlisted:make"'
    assert "does not list" in ask(Train(round=1, weights=weights), swap=swap).error.reason
    assert not (tmp_path / "ran").exists()


def test_pretrained_weights_in_a_folder_reach_a_site_in_its_bundle(train, tmp_path):
    transformers = pytest.importorskip("transformers")
    allow_messages()
    words, weights = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "bad", "good", "film"], tmp_path / "bert"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(weights)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(weights)
    (rows := tmp_path / "rows.csv").write_text("text,label\n" + "a bad film,0\na good film,1\n" * 20)
    run = train(model__name=f"hf:{weights}", data__source=rows, data__text="text", data__partition="iid", rounds=1)
    model_code.gather(tmp_path / "code", Experiment(run.folder.settings, tmp_path), [])
    message = instruction(run, Train(round=1, weights=RoundLog(run.folder).checkpoint(0).weights))

    # The site is on another machine, where the server's folder does not exist.
    config = wire.text(message.content, "config").replace(str(weights), "/on/the/server")
    message.content["config"] = wire.text_record(config)
    node = {"client-id": "0", "data": str(rows), "state": str(tmp_path / "state"), "code": str(tmp_path / "code")}
    reply = app(message, Context(0, 1, node | {"runs": "hf:/on/the/server"}, RecordDict(), {}))
    assert not reply.has_error(), reply.error.reason
    assert wire.decode(reply.content, Trained).rows > 20
