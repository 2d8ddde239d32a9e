"""The product as users get it: installed outside the checkout, beside dependencies that are already there."""

import os
import shutil
import site
import subprocess
import sys
import venv
from functools import partial
from pathlib import Path

import pytest

import fedunlearn
from tests.source import FOLDERS

ROOT = Path(__file__).parent.parent
SHIPPED = (*FOLDERS, ".editable", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # it names the checkout
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in SHIPPED:
        (partial(shutil.copytree, symlinks=True) if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Copy", cwd=folder)
    return folder


def install(folder, *requirement):
    """Returns the new environment's `bin`. A path in a `.pth` file brings the dependencies, but not the checkout."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    packages = next((folder / "env" / "lib").glob("python*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    call(python, "-m", "pip", "install", *OFFLINE, "--no-compile", "--ignore-installed", *requirement, cwd=folder)
    found = f"import importlib.util as u; print([name for name in {(*FOLDERS, 'tests')} if u.find_spec(name)])"
    assert call(python, "-c", found, cwd=folder) == "['fedunlearn']\n"
    where = call(python, "-c", "import fedunlearn.simulations as s; print(s.__file__)", cwd=folder)
    assert not Path(where.strip()).resolve().is_relative_to(ROOT)
    return python.parent


@pytest.mark.parametrize("origin", ["wheel", "git", "editable"])
def test_the_demo_and_a_new_project_run_once_installed(origin, clone, tmp_path):
    requirement = ["--editable", clone] if origin == "editable" else [f"git+{clone.as_uri()}"]
    if origin == "wheel":  # by way of the source distribution, as a release is
        call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=clone)
        call(sys.executable, "-m", "pip", "wheel", *OFFLINE, next(tmp_path.glob("*.tar.gz")), cwd=tmp_path)
        requirement = list(tmp_path.glob("fedunlearn-*.whl"))
    command, project = install(tmp_path, *requirement) / "fedunlearn", tmp_path / "my project"

    assert origin != "wheel" or "was then forgotten" in call(command, "demo", cwd=tmp_path)
    call(command, "new", project, cwd=tmp_path)
    steps = [
        line.split() for line in (project / "README.md").read_text().splitlines() if line.startswith("fedunlearn ")
    ]
    for step in steps if origin == "wheel" else steps[:1]:
        call(command, *step[1:], cwd=project)

    run = fedunlearn.Run(project / "runs" / "first")
    assert run.status().rounds == 20
    if origin == "wheel":
        assert run.status().clients["north"] == "forgotten"
        lines = (project / "predictions.csv").read_text().splitlines()
        assert [line.split(",")[:2] for line in (lines[0], *lines[-2:])] == [
            ["id", "prediction"],
            ["P567", "malignant"],
            ["P568", "benign"],
        ]


def test_flwr_run_trains_a_new_project_to_the_same_bytes_from_another_working_folder(cli, tmp_path):
    project = tmp_path / "3 Wards_ü"
    cli("new", project)
    call(
        sys.executable,
        "-m",
        "fedunlearn.simulations.quiet_flwr",
        "run",
        project,
        "--stream",
        "--run-config",
        "rounds=2",
        cwd=tmp_path,
    )
    direct = fedunlearn.train(project / "experiment.toml", out=tmp_path / "direct", settings={"rounds": 2})
    assert fedunlearn.Run(project / "runs" / "flower").model_sha256 == direct.model_sha256


def test_a_copied_project_is_not_run_on_the_original_s_files(tmp_path, monkeypatch):
    from fedunlearn.cli.template import write_project
    from fedunlearn.simulations.flower_app import project_home

    write_project(tmp_path / "first")
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (copy / "experiment.toml").write_text("rounds = 1")
    with pytest.raises(fedunlearn.Refused, match="Set `home`"):
        project_home(copy, tmp_path / "first")
    monkeypatch.chdir(copy)
    assert project_home(copy, tmp_path / "moved away") == copy


def test_new_overwrites_nothing(cli, tmp_path):
    (tmp_path / "model.py").write_text("mine")
    assert "model.py" in cli("new", ".", code=2)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.py", "mine")]


def test_help_imports_nothing_heavy(tmp_path):
    report = subprocess.run(
        ["fedunlearn", "--help"], env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in report.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "flwr", "ray", "pydantic", "fastapi", "httpx", "sklearn"}
