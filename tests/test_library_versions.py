"""The libraries whose unpublished parts we use are the versions that we declare, and still have those parts."""

import ast
import importlib
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from flwr.app import Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from packaging.requirements import Requirement

from fedunlearn.flower.unpublished.frames import allow_messages
from tests.source import sources

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LIBRARIES = ("flwr", "ray", "opacus")


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_installed_version_is_within_bounds_that_have_a_ceiling(library):
    (bounds,) = (r.specifier for r in map(Requirement, PROJECT["project"]["dependencies"]) if r.name == library)
    assert version(library) in bounds and "9999" not in bounds


def test_every_name_that_we_import_from_them_exists():
    imported = {
        (node.module, alias.name)
        for _, tree in sources()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in LIBRARIES
        for alias in node.names
    }
    assert ("opacus.accountants.analysis.gdp", "delta_eps_mu") in imported
    assert not [(module, name) for module, name in imported if not hasattr(__import__(module, fromlist=[name]), name)]


def test_the_private_attributes_that_we_touch_exist():
    assert {"_task_id", "_run_id", "_node_id"} <= set(vars(TaskIdentity))
    assert isinstance(HttpGrid._runtime_client, property)
    allow_messages()
    message = Message(RecordDict(), 2, "train")
    message.metadata.__dict__["_message_id"] = "ours"
    assert message.metadata.message_id == "ours"
    assert hasattr(importlib.import_module("ray.exceptions").RayActorError, "actor_init_failed")
