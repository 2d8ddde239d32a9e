"""Rules of the source's layout that import-linter cannot state."""

import ast
import re
from collections import Counter

import pytest

from fedunlearn.methods.table import RequestOptions
from tests.source import ROOT, sources

PUBLISHED = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy", "flwr.server.strategy"}
TABLES = {"fedunlearn/methods/table.py", "fedunlearn/__init__.py"}


def nodes(kind):
    return [(path, node) for path, tree in sources() for node in ast.walk(tree) if isinstance(node, kind)]


def test_flowers_unpublished_names_are_in_one_package():
    imports = [(path, node.module or "") for path, node in nodes(ast.ImportFrom)]
    imports += [(path, alias.name) for path, node in nodes(ast.Import) for alias in node.names]
    folders = {str(path.parent) for path, module in imports if module.startswith("flwr") and module not in PUBLISHED}
    assert folders == {"fedunlearn/flower/unpublished"}


@pytest.mark.parametrize("method", ["lmcleaner", "fedup", "purge"])
def test_only_its_own_files_and_the_table_name_a_method(method):
    own = ("fedunlearn/online/",) * (method == "lmcleaner")
    others = (path for path, _ in sources() if method not in str(path) and not str(path).startswith((*own, *TABLES)))
    assert [str(path) for path in others if method in (ROOT / path).read_text().lower()] == []


def test_only_its_own_files_read_a_methods_options():
    generic = {"epsilon", "delta"}  # these are also the words for any privacy budget
    readers = {
        str(path) for path, node in nodes(ast.Attribute) if node.attr in RequestOptions.model_fields.keys() - generic
    }
    assert [path for path in readers if not re.search("lmcleaner|online|federaser", path)] == []


def test_no_class_name_is_used_twice():
    names = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
