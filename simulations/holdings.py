"""Simulated clients' rows, loaded once in each worker."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Context

from fedunlearn.data.rows import Rows
from fedunlearn.data.sources import Holding, Source, open_source
from fedunlearn.ledger.manifest import Brief
from simulations.scenarios import scenario


def holding(source: Source, brief: Brief, client: str, state: Path | None = None) -> Holding:
    own = source.holding(client, brief.data, state)

    def dealt(name: str) -> Rows:
        return (own if name == client else source.holding(name, brief.data)).train

    return replace(own, train=scenario(brief.settings, brief.data).rows(client, dealt))


class Holdings:
    """It keeps those of the latest run that it was asked about."""

    def __init__(self) -> None:
        self._run = ""
        self._loaded: dict[str, Holding] = {}

    def __call__(self, brief: Brief, context: Context) -> Holding:
        if brief.run != self._run:
            self._source, self._loaded, self._run = open_source(brief.settings, brief.home), {}, brief.run
        client = str(context.node_config["client-id"])
        if client not in self._loaded:
            self._loaded[client] = holding(self._source, brief, client, Path(str(context.node_config["state"])))
        return self._loaded[client]
