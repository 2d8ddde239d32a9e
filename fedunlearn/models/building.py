"""Building a model from its name, and checking that it fits the data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from fedunlearn.core import state_dicts
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.core.task import task_of
from fedunlearn.core.task_names import DEFAULT_MODELS
from fedunlearn.core.tensors import seeded
from fedunlearn.data.encoding import example
from fedunlearn.errors import Refused, suggest
from fedunlearn.models import adapting
from fedunlearn.models.cnn import cnn, resnet, wide_cnn
from fedunlearn.models.mlp import mlp
from fedunlearn.models.pretrained import pretrained
from fedunlearn.models.text import BagOfWords, Transformer
from fedunlearn.models.unet import UNet
from fedunlearn.settings.model import Model
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.system import compute, plugins
from fedunlearn.system.console import logger

BUILT_IN: dict[str, Callable[[Schema], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "lenet": partial(cnn, batch_norm=False),
    "wide-cnn": wide_cnn,
    "resnet": resnet,
    "unet": UNet,
    "text": BagOfWords,
    "transformer": Transformer,
}


def build(name: str | Model, schema: Schema, home: Path, seed: int) -> nn.Module:
    """Build the model in evaluation mode, with initial weights that depend on `seed` alone."""
    settings = Model(name=name) if isinstance(name, str) else name
    make = _maker(settings, schema, home)  # outside the seed, as importing a module may draw numbers
    with seeded(seed):
        model = make()
        if not settings.built_in and not settings.pretrained and schema.encoder_version > 2:
            model = adapting.unwrapped(settings.name, model)
            with _fitting(settings.name, example(schema)), torch.enable_grad():
                adapting.adapt(model, example(schema), task_of(schema))
        check_fit(settings.name, model.eval(), example(schema), schema)  # also makes lazy layers
    return model


def build_to_train(config: RunConfig, name: str, seed: int) -> nn.Module:
    """Build any architecture for a run's data, on the run's device."""
    model = build(config.settings.model.model_copy(update={"name": name}), config.data, config.home, seed)
    if name in BUILT_IN:  # it halves a CPU's time in convolutions, but breaks a user's `Tensor.view`
        model.to(memory_format=torch.channels_last)
    return model.to(compute.device(config.settings))


def rebuild(config: RunConfig, tensors: Mapping[str, Tensor] | None = None) -> nn.Module:
    """Build a run's model: as it started, or with `tensors` loaded."""
    name = config.settings.model.name
    model = build(config.settings.model, config.data, config.home, config.settings.seed)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    wanted = {key: tuple(t.shape) for key, t in tensors.items()} if tensors else shapes
    if shapes != wanted or any(shapes.get(spec.names[0]) != spec.shape for spec in config.layout.spans):
        raise Refused(f'"{name}" no longer builds the model that this run was started with.')
    if tensors:
        model.load_state_dict(tensors)
    return model


def rebuild_as_started(config: RunConfig) -> nn.Module:
    """Build a run's model to train. Frozen tensors are never sent, so they must come out as at the start."""
    model = rebuild(config)
    if state_dicts.sha256(state_dicts.frozen(model.state_dict(), config.layout)) != config.layout.frozen_sha256:
        raise Refused("the model's frozen tensors, as built here, are not those that the run started with.")
    return model


@torch.no_grad()
def check_fit(name: str, model: nn.Module, x: Tensor, schema: Schema) -> None:
    with _fitting(name, x):
        logits, task = model(x), task_of(schema)
        if not isinstance(logits, Tensor) or logits.shape != task.shape_for(x):
            usual = DEFAULT_MODELS.get(schema.task) if name in BUILT_IN else None
            raise adapting.Misfit(adapting.needs_logits(logits, len(x), task) + (f'. Try "{usual}"' if usual else ""))


def check_training(config: RunConfig, rows: Rows) -> None:
    """Refuse a model that fails on a few real rows, on one alone, or in a step of training."""
    name, local, model = config.settings.model.name, config.settings.local, rebuild(config)
    few = min(64, max(2, config.task.batch))
    x, y = rows.x[:few], rows.y[:few]
    check_fit(name, model, x, config.data)
    if config.settings.model.built_in or config.settings.model.pretrained or not rows:
        return
    check_fit(name, model, x[:1], config.data)
    if name.startswith("__main__:"):
        logger.warning('Only this program can import "%s". To forget from another, move it into a module.', name)
    if (local.loss or local.train) and adapting.is_adapted(model):
        logger.warning('"%s" gets logits for each class, not what "%s" returns.', local.loss or local.train, name)
    if local.train or len(x) < 2:
        return
    loss, size = config.loss(), max(2, local.batch_size)
    try:
        with seeded(0), torch.enable_grad():
            loss(model.train()(x[:size]), y[:size]).backward()
    except Exception as error:
        under = f' under the loss "{local.loss}"' if local.loss else ""
        raise Refused(f'the model "{name}" cannot be trained{under}: {error}') from error


@contextmanager
def _fitting(name: str, x: Tensor) -> Iterator[None]:
    misfit = f'the model "{name}" does not fit the data'
    try:
        yield
    except adapting.Misfit as error:
        raise Refused(f"{misfit}: {error}.") from None
    except Exception as error:
        raise Refused(f"{misfit}, whose rows are {x.dtype} of shape {tuple(x.shape[1:])}: {error}") from error


def _maker(settings: Model, schema: Schema, home: Path) -> Callable[[], nn.Module]:
    name = settings.name
    if settings.pretrained:
        return pretrained(settings, schema)
    if settings.tune != "head":
        raise Refused(f'model.tune is for Hugging Face models, and "{name}" is not one. Leave it out.')
    if name in BUILT_IN:
        return partial(BUILT_IN[name], schema)
    if ":" not in name:
        raise Refused(
            f'unknown model "{name}".{suggest(name, BUILT_IN)} '
            f'Use {", ".join(BUILT_IN)}, a Hugging Face model as "hf:NAME", or your own "module:function".'
        )
    return partial(_call, name, plugins.load(name, home), schema)


def _call(name: str, make: Callable[..., object], schema: Schema) -> nn.Module:
    """Call a user's function for its model, with `shape` or `classes` if it requires them."""
    known = {"shape": schema.shape, "classes": schema.outputs}
    try:
        required = [p.name for p in plugins.signature(make).parameters.values() if p.default is p.empty]
        model = make(**{key: value for key, value in known.items() if key in required})
    except Exception as error:
        raise Refused(
            f'calling "{name}" failed: {error}. It may require `shape` and `classes`, and no more.'
        ) from error
    if not isinstance(model, nn.Module):
        raise Refused(f'"{name}" returned a {type(model).__name__}, not a torch.nn.Module.')
    return model
