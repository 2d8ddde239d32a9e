import gc
import logging

import pytest
from flwr.server import server

from fedunlearn.flower import names
from fedunlearn.settings.definition import Settings
from fedunlearn.system import compute


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(names, "JOIN_SECONDS", 0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Flower's Bulyan calls it for every array
    caplog.set_level(logging.ERROR, "flwr")
    with compute.reproducible(Settings()):  # one thread, as the models are tiny
        yield


@pytest.fixture(autouse=True)
def in_order(monkeypatch):
    """The older server gathers replies in any order, and Bulyan breaks ties by it."""
    gather = server.fit_clients

    def fit_clients(*arguments, **named):
        results, failures = gather(*arguments, **named)
        return sorted(results, key=lambda result: result[0].cid), failures

    monkeypatch.setattr(server, "fit_clients", fit_clients)
