"""With tiny encoders saved to a folder, so that nothing is downloaded."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fedunlearn import Refused, Run
from fedunlearn.clients import training
from fedunlearn.core.schema import Schema
from fedunlearn.data.sources import open_source
from fedunlearn.models import tuning
from fedunlearn.models.building import build
from fedunlearn.settings.model import Model, located
from fedunlearn.standalone import hub

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "very", "awful", "superb", "[", "]"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
HEAD = 2 * (16 + 1)
TEXT = Schema(classes=(0, 1), shape=(16,), kind="integer")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def reviews(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{' '.join(rng.choice(WORDS[5:9], rng.integers(1, 4)))} {WORDS[9 + n % 2]},{n % 2}" for n in range(120)]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    return {"data__source": tmp_path / "reviews.csv", "data__partition": "iid", "data__clients": 3, "rounds": 5}


@pytest.mark.parametrize(("tune", "sent"), [("head", 0), ("adapters", 2 * 2 * 2 * 16 * 8), ("layers", 2224)])
def test_only_what_trains_is_logged_and_a_client_can_be_forgotten(tune, sent, bert, reviews, train):
    run = train(model__name=bert, model__tune=tune, **reviews)
    assert run.folder.config.layout.size == HEAD + sent
    assert run.forget("1").state == "done"
    assert run.predict(["the film was awful", "very superb"]).argmax(1).tolist() == [0, 1]


def test_a_workers_clients_share_one_copy_of_the_frozen_weights(bert, reviews, train, monkeypatch):
    held, descend = [], training.descend
    monkeypatch.setattr(training, "descend", lambda loaded, *rest: held.append(loaded.model) or descend(loaded, *rest))
    run = train(model__name=bert, model__tune="adapters", **reviews | {"data__clients": 6, "rounds": 2, "workers": 1})
    frozen = [{p.data_ptr() for p in model.parameters() if not p.requires_grad} for model in held]
    assert len(frozen) == 12 and frozen[0] and all(places == frozen[0] for places in frozen)
    assert len(run.folder.store.all("frozen")) == 1


def test_adapters_are_pefts_start_at_zero_and_can_be_merged(bert, tmp_path):
    ids = torch.from_numpy(hub.token_ids(bert[3:], ["the film was awful"], 16))
    plain, adapted = (build(Model(name=bert, tune=tune), TEXT, tmp_path, 0).encoder for tune in ("head", "adapters"))
    layers = tuning.adapters(adapted).values()
    assert {type(layer).__module__ for layer in layers} == {"peft.tuners.lora.layer"}
    assert torch.equal(adapted(ids), plain(ids))
    for layer in layers:
        torch.nn.init.normal_(layer.lora_B["default"].weight)
    wanted = adapted(ids)
    assert tuning.merged(adapted.body).state_dict().keys() == plain.body.state_dict().keys()
    assert torch.allclose(adapted(ids), wanted, atol=1e-5) and not torch.allclose(plain(ids), wanted, atol=1e-3)


def test_a_frozen_encoder_sees_a_row_once_and_gives_the_same_bytes_in_any_batch(bert, tmp_path):
    model, calls = build(bert, TEXT, tmp_path, 0), []
    ids = torch.from_numpy(hub.token_ids(bert[3:], ["film film film", "was was", "film film film"], 16))
    batched = model.classifier(6 * torch.nn.functional.normalize(model.encoder(ids)))
    model.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert torch.allclose(model(ids), batched, atol=1e-5)
    assert torch.equal(model.train()(ids), model(ids))
    assert len(calls) == 2
    model.load_state_dict({name: -tensor for name, tensor in model.state_dict().items()})
    model(ids)
    assert len(calls) == 4


def test_text_that_spells_a_special_token_stays_text(bert):
    assert np.count_nonzero(hub.token_ids(bert[3:], ["[PAD]"], 8)) == 5


def test_an_exported_text_model_gives_the_served_probabilities(bert, reviews, train, tmp_path):
    run, texts = train(model__name=bert, **reviews), ["awful", "the film was very superb", ""]
    run.export(tmp_path / "model.pt2")
    logits = torch.export.load(tmp_path / "model.pt2").module()(torch.from_numpy(hub.token_ids(bert[3:], texts, 16)))
    assert np.allclose(logits.softmax(1).detach(), run.predict(texts), atol=1e-5)


def test_an_image_encoder_takes_images_of_any_size(train, tmp_path):
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)).save_pretrained(
        tmp_path / "vit"
    )
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"size": {"height": 16, "width": 16}}')
    run = train(model__name=located("hf:vit", tmp_path), rounds=1, data__limit=100)
    assert run.folder.config.layout.size == 10 * (16 + 1)
    assert run.predict(np.zeros((3, 8, 8), np.float32)).shape == (3, 10)


IMAGES = Schema(classes=(0, 1), shape=(3, 16, 16), kind="pixels")


@pytest.fixture
def vit(tmp_path):
    """A classifier's checkpoint, which lacks the weights of the bare encoder's pooler."""

    def vit(**recipe):
        config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
        transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
        (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps({"size": 16} | recipe))
        return f"hf:{tmp_path / 'vit'}"

    return vit


@pytest.mark.parametrize(
    ("recipe", "version", "black_and_white"),
    [
        ({}, 2, [-1, 1]),
        ({"do_normalize": False}, 2, [0, 1]),
        ({"do_normalize": False, "do_rescale": False}, 2, [0, 255]),
        ({"rescale_factor": 2 / 255, "image_mean": [1.0] * 3, "image_std": [4.0] * 3}, 2, [-0.25, 0.25]),
        ({"do_normalize": False}, 1, [-1, 1]),  # as a format 1 run was trained
    ],
)
def test_an_older_run_s_pixels_reach_its_encoder_as_they_did(vit, tmp_path, recipe, version, black_and_white):
    encoder, seen = (
        build(vit(**recipe), IMAGES.model_copy(update={"encoder_version": version}), tmp_path, 0).encoder,
        [],
    )
    encoder.body.register_forward_pre_hook(lambda _, __, given: seen.append(given["pixel_values"]), with_kwargs=True)
    encoder(torch.stack([torch.zeros(3, 16, 16), torch.ones(3, 16, 16)]))
    assert seen[0].mean((1, 2, 3)).tolist() == pytest.approx(black_and_white, abs=1e-4)


RECIPES = [
    {"image_processor_type": "ViTImageProcessor", "resample": 3, "do_normalize": False},
    {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16},
    {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}, "crop_pct": 0.5},
    {"image_processor_type": "MobileViTImageProcessor", "size": {"shortest_edge": 24}, "crop_size": 16},  # BGR
]
PHOTOS = """
import pathlib, torch
from PIL import Image

def load(client):
    return [(Image.open(p), p.parent.name) for p in sorted(pathlib.Path(__file__).parent.glob("photos/*/*.png"))]

def normalised(client):
    return [(torch.randn(3, 16, 16), n % 2) for n in range(8)]
"""


@pytest.fixture
def photos(tmp_path):
    """Red and blue images of many sizes."""
    rng, paths = np.random.default_rng(0), []
    for number in range(24):
        pixels = rng.integers(0, 100, (3 + 2 * number, 50 - 2 * number, 3), np.uint8)
        pixels[..., 2 * (number % 2)] += 150
        paths.append(tmp_path / "photos" / ("red", "blue")[number % 2] / f"{number:02}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(paths[-1])
    (tmp_path / "mine.py").write_text(PHOTOS)
    return sorted(paths)


@pytest.mark.parametrize("source", ["photos", "mine:load"])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe["image_processor_type"])
def test_an_encoder_gets_exactly_what_its_own_processor_gives(recipe, source, vit, photos, train, tmp_path):
    name, seen = vit(**recipe), []
    run = train(model__name=name, data__source=source, data__clients=1, data__test_share=0, rounds=1)
    processor = transformers.AutoImageProcessor.from_pretrained(name[3:], backend="pil")
    wanted = processor([Image.open(path) for path in photos], return_tensors="pt")["pixel_values"]
    x = open_source(run.folder.settings, tmp_path).client_data("0", run.folder.config.data).train.x[:]
    encoder = run.model().encoder
    encoder.body.register_forward_pre_hook(lambda _, __, given: seen.append(given["pixel_values"]), with_kwargs=True)
    encoder(x)
    assert torch.equal(seen[0], wanted)


def test_a_run_on_processed_images_forgets_predicts_exports_and_moves(vit, photos, train, tmp_path):
    settings = {"model__name": vit(**RECIPES[1]), "data__source": "photos", "data__partition": "iid"}
    run = train(**settings)
    run.forget("1", method="retrain")
    assert run.model_sha256 == train(**settings, exclude="1").model_sha256
    wanted = run.predict(tmp_path / "photos")
    assert wanted.argmax(1).tolist() == [0] * 12 + [1] * 12
    assert np.allclose(run.predict(np.asarray(Image.open(photos[0]))[None]), wanted[:1], atol=1e-6)
    run.export(tmp_path / "model.pt2")
    x = hub.image_processor(settings["model__name"][3:])(list(map(Image.open, photos)), return_tensors="pt")
    exported = torch.export.load(tmp_path / "model.pt2").module()(x["pixel_values"])
    assert np.allclose(exported.softmax(1).detach(), wanted, atol=1e-5)
    moved = shutil.move(tmp_path, tmp_path.with_name(f"{tmp_path.name} moved"))
    hub.image_processor.cache_clear()
    assert np.array_equal(Run(moved / run.path.name).predict(moved / "photos"), wanted)


def test_images_are_not_normalised_twice(vit, photos, train):
    settings = {"model__name": vit(), "data__source": "mine:normalised", "rounds": 1}
    with pytest.raises(Refused, match=r'data\.kind = "float"'):
        train(**settings)
    assert train(**settings, data__kind="float").folder.config.data.processor == ""


def test_images_are_refused_without_a_processor_that_gives_one_size(bert, vit, photos, train):
    with pytest.raises(Refused, match="the data is images, but no image processor"):
        train(model__name=bert, data__source="photos")
    with pytest.raises(Refused, match="images of different sizes"):
        train(model__name=vit(**RECIPES[1], do_center_crop=False), data__source="photos")


def test_weights_that_a_checkpoint_lacks_lock_out_no_other_processor(vit, train, cli):
    run = train(model__name=vit(), rounds=1, data__limit=100)
    arguments = ("forget", run.path, "--client", "1", "--method", "retrain", "--json")
    assert cli(*arguments, env={"ATEN_CPU_CAPABILITY": "default"})["state"] == "done"


def test_an_encoder_that_does_not_suit_is_refused(bert, tmp_path):
    for model, schema, message in [
        (bert, TEXT.model_copy(update={"kind": "float"}), "reads text"),
        (bert, TEXT.model_copy(update={"shape": (64,)}), "at most 16 tokens"),
        (Model(name=bert, tune="layers", layers=3), TEXT, "has 2 layers"),
        (f"hf:{tmp_path}", TEXT, "cannot load the Hugging Face model"),
    ]:
        with pytest.raises(Refused, match=message):
            build(model, schema, tmp_path, 0)
