import math
import pickle

import pytest
import torch
from flwr.app import ArrayRecord, Message
from flwr.serverapp.strategy import Strategy
from hypothesis import given
from hypothesis import strategies as st

import fedunlearn
from fedunlearn.core.messages import Trained
from fedunlearn.core.state_dicts import sha256
from fedunlearn.flower import wire
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.sampling import pick
from tests.nodes import Clients


def test_a_round_is_the_mean_of_the_clients_weights_by_rows(train, tampered):
    replies = []

    def record(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            replies.append(wire.decode(reply.content, Trained))
        return reply

    run = train(rounds=1, engine=tampered(record))
    expected = sum(reply.rows * reply.weights.double() for reply in replies) / sum(reply.rows for reply in replies)
    assert len({reply.rows for reply in replies}) > 1
    torch.testing.assert_close(RoundLog(run.folder).checkpoint(1).weights, expected.float())


@pytest.mark.parametrize(
    "local",
    [{}, {"momentum": 0.9, "lr": 0.03}, {"optimizer": "adam", "lr": 0.005}, {"optimizer": "adamw", "lr": 0.005}],
)
def test_each_optimiser_learns(train, local):
    assert train(local__epochs=3, **{f"local__{key}": value for key, value in local.items()}).status().accuracy > 0.75


def test_flowers_own_start_drives_the_strategy_to_the_same_model(run, tmp_path):
    folder = RunFolder.create(tmp_path / "flower", run.folder.manifest)
    strategy = Averaging(folder)
    assert isinstance(strategy, Strategy)
    with folder.locked():
        result = strategy.start(Clients(folder), ArrayRecord(), 8)
    assert sha256(result.arrays.to_torch_state_dict()) == fedunlearn.Run(folder.path).model_sha256 == run.model_sha256


def test_the_same_settings_give_the_same_bytes_whatever_the_order_of_replies(train, tampered):
    settings = {"model__name": "tests.models:Awkward", "fraction": 0.6, "rounds": 4}
    first = train(**settings).model_sha256
    settings["engine"] = tampered(lambda message, context, call_next: call_next(message, context))
    torch.manual_seed(123)
    assert train(**settings).model_sha256 == first != train(**settings, seed=1).model_sha256


def test_the_log_does_not_change_training(train, run):
    assert train(log__precision="float32").model_sha256 == train(log__window=2).model_sha256 == run.model_sha256


def test_extending_a_run_equals_training_it_at_once(train, run):
    assert train(out=train(rounds=3).path).model_sha256 == run.model_sha256


def test_awkward_models_train_forget_and_stay_valid(train):
    run = train(model__name="tests.models:Awkward")
    start = RoundLog(run.folder).checkpoint(0).weights
    frozen = run.model().frozen.weight.clone()
    run.forget("1", replay=0)
    model = run.model()
    assert len(start) < frozen.numel()  # so the frozen layer is not in the log
    assert torch.equal(model.frozen.weight, frozen) and model.constant.item() == 2**40 + 1
    assert model.third.weight is model.second.weight
    assert model.norm.num_batches_tracked.dtype == torch.int64 and model.norm.num_batches_tracked > 8
    assert (model.norm.running_var > 0).all() and model.norm.running_mean.abs().sum() > 0


def test_empty_clients_and_lone_rows_do_not_stop_a_batchnorm_run(train, caplog):
    run = train(model__name="tests.models:Awkward", data__clients=100, data__alpha=0.05, data__limit=300, rounds=2)
    status, cohort = run.status(), RoundLog(run.folder).cohort(1)
    assert status.empty_clients and status.empty_clients[0] in caplog.text and not status.dropped_replies
    assert set(cohort) == set(status.clients) - set(status.empty_clients)
    assert min(stats.rows for stats in cohort.values()) == 1


FAULTS = {
    "nan": lambda w: {"weights": w.index_fill(0, torch.tensor(5), math.nan)},
    "infinity": lambda w: {"weights": w.index_fill(0, torch.tensor(5), -math.inf)},
    "wrong shape": lambda w: {"weights": w[:1]},
    "wrong type": lambda w: {"weights": w.long()},
    "missing tensor": lambda w: {"weights": None},
    "no rows": lambda w: {"rows": 0},
    "negative rows": lambda w: {"rows": -5},
    "nan rows": lambda w: {"rows": math.nan},
    "raises": lambda w: 1 / 0,
}


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_is_dropped_and_recorded(train, tampered, fault):
    def spoil(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["client-id"] != "2":
            return reply
        body = wire.decode(reply.content, Trained)
        return Message(wire.encode(body.model_copy(update=FAULTS[fault](body.weights))), reply_to=message)

    run = train(rounds=2, engine=tampered(spoil))
    assert {(reply.round, reply.client) for reply in run.status().dropped_replies} == {(1, "2"), (2, "2")}
    assert run.model_sha256 == train(rounds=2, exclude="2").model_sha256


def test_when_every_client_fails_the_last_good_round_is_kept(train, tampered, run, tmp_path):
    def fail_late(message, context, call_next):
        if '"round":4' in wire.text(message.content, "fields"):
            raise OSError("the site's disk is gone")
        return call_next(message, context)

    with pytest.raises(fedunlearn.FedUnlearnError, match=r"every client failed in round 4.*disk is gone"):
        train(out=tmp_path / "r", engine=tampered(fail_late))
    assert fedunlearn.Run(tmp_path / "r").status().rounds == 3
    assert train(out=tmp_path / "r").model_sha256 == run.model_sha256


def test_divergence_fails_promptly_and_names_the_cure(train, tmp_path):
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"diverged.*local\.lr"):
        train(out=tmp_path / "r", local__lr=1e4)
    assert fedunlearn.Run(tmp_path / "r").status().rounds <= 1


@given(st.sets(st.text(min_size=1), min_size=1, max_size=30), st.floats(0.01, 1), st.integers(0, 99), st.randoms())
def test_sampling_depends_on_ids_not_on_their_order(ids, fraction, number, random):
    roster = sorted(ids)
    picked = pick(tuple(roster), fraction, 0, number)
    random.shuffle(roster)
    assert pick(tuple(roster), fraction, 0, number) == picked
    assert len(set(picked)) == max(1, round(fraction * len(ids)))


def test_sampling_gives_every_client_its_share():
    roster = tuple(map(str, range(20)))
    picks = [client for number in range(2000) for client in pick(roster, 0.25, 0, number)]
    assert all(430 < picks.count(client) < 570 for client in roster)


def test_the_log_can_be_read_in_another_process(run):
    log = RoundLog(run.folder)
    copied, spec = pickle.loads(pickle.dumps(log)), log.layout.weights[0]
    assert copied.rounds == 8 and copied.updates(3).of(1, spec).equal(log.updates(3).of(1, spec))
