import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings

import fedunlearn
from fedunlearn.simulations.backends import local
from fedunlearn.storage import seal
from fedunlearn.system import compute, quiet
from tests import forked
from tests.nodes import Tampered

os.environ.update(quiet.SWITCHES)
# The tests themselves keep the cores busy, so a run starts a pool only where a test asks for one.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = str(ROOT)  # so that other processes find tests.models
SMALL = {"rounds": 8, "data.clients": 5, "data.limit": 600, "local.lr": 0.1, "local.batch-size": 16}


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that has been imported


@pytest.fixture
def train(tmp_path):
    """Trains a small run on digits. Keywords are settings, with `__` for a dot and `_` for a hyphen."""
    numbers = itertools.count()

    def train(out=None, engine="local", **changes):
        changes = {key.replace("__", ".").replace("_", "-"): value for key, value in changes.items()}
        out = out or tmp_path / f"run{next(numbers)}"
        return fedunlearn.train(out=out, settings=SMALL | changes, engine=engine, home=tmp_path)

    return train


@pytest.fixture(scope="session")
def _trained_once(tmp_path_factory):
    return fedunlearn.train(out=tmp_path_factory.mktemp("trained"), settings=SMALL).path


@pytest.fixture
def run(_trained_once, tmp_path):
    """A copy of what `train()` gives."""
    return fedunlearn.Run(shutil.copytree(_trained_once, tmp_path / "copied"))


@pytest.fixture
def small_flags():
    """The settings of `train()`, for the command line."""
    return [flag for key, value in SMALL.items() for flag in ("--set", f"{key}={value}")]


@pytest.fixture
def cli(tmp_path, request):
    """Runs the command, checks its exit code, and returns what it printed; parsed, with `--json`.

    The command's own tests, and any call that sets the environment or starts Ray, run the installed program.
    """

    def cli(*arguments, code=0, env=None):
        command, options = ["fedunlearn", *map(str, arguments)], {"cwd": tmp_path, "env": os.environ | (env or {})}
        if env or "ray" in command or request.path.parent.name == "cli":
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
        else:
            done = forked.run_command(command, **options)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if code else json.loads(done.stdout) if "--json" in command else done.stdout

    return cli


@pytest.fixture
def snapshot():
    """Every file under a folder, with its contents."""
    return lambda folder: {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("FEDUNLEARN_TEST_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}; name their folder in FEDUNLEARN_TEST_DATA")
    return folder


@pytest.fixture
def client_files(tmp_path):
    """Writes one .npz for each named client, with two classes that the first feature tells apart."""

    def write(*names, rows=40, ids=False):
        folder = tmp_path / "clients"
        folder.mkdir(exist_ok=True)
        for name in names:
            x = np.random.default_rng(list(name.encode())).normal(size=(rows, 4)).astype(np.float32)
            named = {"id": np.array([f"r{row}" for row in range(rows)])} if ids else {}
            np.savez(folder / f"{name}.npz", x=x, y=np.where(x[:, 0] > 0, "sick", "well"), **named)
        return folder

    return write


@pytest.fixture
def tampered():
    """Makes an in-process engine whose ClientApp passes each call through `mod(message, context, call_next)`."""
    return lambda mod: lambda folder: nullcontext(Tampered(folder, mod))


@pytest.fixture
def as_deployed():
    """Marks a simulated run as one whose clients are real sites, which only an engine that a test gives can reach."""

    def as_deployed(run):
        folder = run.folder
        with folder.locked(), folder.changing():
            folder.amend(deployed=True)
            folder.store.replace(seal.stage_start(folder.store, folder.manifest))

    return as_deployed


@pytest.fixture
def pooling(monkeypatch):
    """The local engine takes any work as large enough for two more processes."""
    monkeypatch.setattr(local, "WORTH_A_POOL", -1)
    monkeypatch.setattr(local, "WORTH_NEW_INTERPRETERS", -1)
    monkeypatch.setattr(compute, "cores", lambda: 2)


@pytest.fixture
def wait_for():
    def wait_for(condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)
        return value

    return wait_for


@pytest.fixture
def spawn(tmp_path):
    """Starts the command in the background, with its log in `process.log`, and kills it at the end."""
    with ExitStack() as stack:

        def spawn(*arguments, env=None):
            log = Path(tempfile.mkstemp(dir=tmp_path, suffix=".log")[1])
            process = subprocess.Popen(
                ["fedunlearn", *map(str, arguments)], cwd=tmp_path, env=os.environ | (env or {}), text=True,
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stack.enter_context(log.open("w")),
            )  # fmt: skip
            process.log = log
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield spawn
