"""Simulated clients' rows, loaded once in each worker, and again when a file changes."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Context

from fedunlearn import limits
from fedunlearn.data.holding import Holding
from fedunlearn.data.omitted import NOTHING, Omitted
from fedunlearn.data.rows import Rows
from fedunlearn.data.source import Source
from fedunlearn.data.sources import open_source
from fedunlearn.errors import BadData, Refused
from fedunlearn.ledger.manifest import Brief
from simulations.scenarios import scenario


def holding(
    source: Source, brief: Brief, client: str, state: Path | None = None, omitted: Omitted = NOTHING
) -> Holding:
    own = source.holding(client, brief.data, state, omitted)

    def dealt(name: str) -> Rows:
        return (own if name == client else source.holding(name, brief.data)).train

    return replace(own, train=scenario(brief.settings, brief.data).rows(client, dealt))


class Holdings:
    """It keeps those of the latest run that it was asked about, within its share of half the machine's memory."""

    def __init__(self) -> None:
        self.sharers = 1
        """The workers on this machine. Any client may come to any of them, so each could end up holding all."""
        self._brief: Brief | None = None
        self._bytes = 0
        self._loaded: dict[str, tuple[tuple[str, Omitted], Holding]] = {}

    def __call__(self, brief: Brief, context: Context, omitted: Omitted) -> Holding:
        try:
            return self._find(brief, str(context.node_config["client-id"]), str(context.node_config["state"]), omitted)
        except Refused as error:
            raise BadData(str(error)) from None

    def _find(self, brief: Brief, client: str, state: str, omitted: Omitted) -> Holding:
        if brief is not self._brief and brief != self._brief:
            self._source, self._loaded, self._bytes = open_source(brief.settings, brief.home), {}, 0
        self._brief, conditions = brief, (self._source.stamp(client), omitted)
        if client in self._loaded and self._loaded[client][0] != conditions:
            self._drop(client)
        if client not in self._loaded:
            own = holding(self._source, brief, client, Path(state), omitted)
            while self._loaded and self._bytes + _size(own) > limits.memory() // (2 * self.sharers):
                self._drop(next(iter(self._loaded)))
            self._loaded[client], self._bytes = (conditions, own), self._bytes + _size(own)
        return self._loaded[client][1]

    def _drop(self, client: str) -> None:
        self._bytes -= _size(self._loaded.pop(client)[1])


def _size(own: Holding) -> int:
    return own.train.x.nbytes + own.held_out.x.nbytes
