import itertools
import shutil
from functools import partial

import pytest
from flwr.app import Error, Message

import fedunlearn
from fedunlearn.data.sources import open_source

# Groups of 3, 2 and 2: clients 0 1 2 | 3 4 | 5 6.
SETTINGS = {
    "strategy": "purge",
    "data.clients": 7,
    "data.limit": 500,
    "data.alpha": 1.0,
    "model.name": "tests.models:Awkward",
    "purge.students": 3,
    "purge.slices": 2,
    "purge.transfer-share": 0.3,
    "purge.teacher-epochs": 2,
    "purge.student-epochs": 2,
    "workers": 1,  # so that tests can watch the work
}


@pytest.fixture
def purge_settings():
    return SETTINGS


@pytest.fixture
def purge(train):
    """Like `train`, for a small purge run."""
    return partial(train, **{key.replace(".", "__").replace("-", "_"): value for key, value in SETTINGS.items()})


@pytest.fixture(scope="session")
def _purged_once(tmp_path_factory):
    return fedunlearn.train(out=tmp_path_factory.mktemp("purge"), settings=SETTINGS)


@pytest.fixture
def copy(_purged_once, tmp_path):
    """Makes copies of what `purge()` gives."""
    numbers = itertools.count()
    return lambda engine="local": fedunlearn.Run(
        shutil.copytree(_purged_once.path, tmp_path / f"copy{next(numbers)}"), engine
    )


@pytest.fixture(scope="session")
def ids(_purged_once):
    """The record ids of each client, and of the transfer set."""
    config = _purged_once.folder.config
    source = open_source(config.settings)
    held = {client: source.client_data(client, config.data).train for client in _purged_once.folder.manifest.clients}
    return {name: rows.ids.tolist() for name, rows in (held | {"transfer": source.transfer(config.data)}).items()}


@pytest.fixture
def without(purge, tmp_path):
    """A fresh run that never had these clients, these rows of clients, and these transfer rows."""
    numbers = itertools.count()

    def listed(rows):
        path = tmp_path / f"ids{next(numbers)}.txt"
        path.write_text("\n".join(rows))
        return path

    def without(clients=(), rows=None, transfer_rows=(), **changes):
        return purge(
            exclude=",".join(clients),
            exclude_samples=",".join(f"{client}:{listed(named)}" for client, named in (rows or {}).items()),
            exclude_transfer_rows=listed(transfer_rows) if transfer_rows else "",
            **changes,
        )

    return without


@pytest.fixture
def tensors_on_disk():
    """The bytes of every tensor file in a run folder: the server's, and each simulated client's own."""
    return lambda run: sorted(path.read_bytes() for path in run.path.rglob("*.safetensors*"))


@pytest.fixture
def offline(tampered):
    """Makes an engine on which these clients fail every call."""

    def offline(*clients):
        def mod(message, context, call_next):
            if context.node_config["client-id"] in clients:
                return Message(Error(0, "no reply"), reply_to=message)
            return call_next(message, context)

        return tampered(mod)

    return offline
