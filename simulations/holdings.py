"""Simulated clients' rows, loaded once in each worker."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Context

from fedunlearn import limits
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
    """It keeps those of the latest run that it was asked about, within its share of half the machine's memory."""

    def __init__(self) -> None:
        self.sharers = 1
        """The workers on this machine. Any client may come to any of them, so each could end up holding all."""
        self._run, self._bytes = "", 0
        self._loaded: dict[str, Holding] = {}

    def __call__(self, brief: Brief, context: Context) -> Holding:
        if brief.run != self._run:
            self._source, self._loaded, self._run = open_source(brief.settings, brief.home), {}, brief.run
            self._bytes = 0
        client = str(context.node_config["client-id"])
        if client not in self._loaded:
            own = holding(self._source, brief, client, Path(str(context.node_config["state"])))
            while self._loaded and self._bytes + _size(own) > limits.memory() // (2 * self.sharers):
                self._bytes -= _size(self._loaded.pop(next(iter(self._loaded))))
            self._loaded[client], self._bytes = own, self._bytes + _size(own)
        return self._loaded[client]


def _size(own: Holding) -> int:
    return own.train.x.nbytes + own.held_out.x.nbytes
