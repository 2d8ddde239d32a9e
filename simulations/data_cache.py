"""Simulated clients' rows, loaded once in each worker, and again when a file changes."""

import os
from dataclasses import replace
from pathlib import Path

from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.lazy import Lazy
from fedunlearn.core.omitted import NOTHING, Omitted
from fedunlearn.core.rows import Rows
from fedunlearn.data.client_data import ClientData
from fedunlearn.data.source import Source
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.scenarios import scenario
from fedunlearn.standalone import resources

WORKING = 768 * resources.MIB
"""The memory that is kept free for torch and for a batch, however small the machine."""


def client_data(
    source: Source, config: RunConfig, client: str, state: Path | None = None, omitted: Omitted = NOTHING
) -> ClientData:
    own = source.client_data(client, config.data, state, omitted)

    def rows_of(name: str) -> Rows:
        return (own if name == client else source.client_data(name, config.data)).train

    return replace(own, train=scenario(config.settings, config.data).rows(client, rows_of))


class DataCache:
    """Keeps the rows of the latest run that it was asked about, within its share of half the machine's memory."""

    def __init__(self) -> None:
        self.sharers = 1
        """The workers on this machine. Any client may come to any of them, so each could end up holding all."""
        self._config: RunConfig | None = None
        self._bytes, self._process = 0, os.getpid()
        self._loaded: dict[str, tuple[tuple[str, Omitted], ClientData]] = {}

    def get(self, config: RunConfig, client: str, state: Path, omitted: Omitted) -> ClientData:
        try:
            return self._find(config, client, state, omitted)
        except Refused as error:
            raise Failure(str(error), Cause.BAD_DATA) from None

    def _find(self, config: RunConfig, client: str, state: Path, omitted: Omitted) -> ClientData:
        if config is not self._config and config != self._config:
            self._source, self._loaded, self._bytes = open_source(config.settings, config.home), {}, 0
        self._config, conditions = config, (self._source.stamp(client), omitted)
        if self._process != os.getpid():  # a Dataset's open files would share their offsets with the parent's
            self._process = os.getpid()
            for name in [name for name, (_, own) in self._loaded.items() if isinstance(own.train.x, Lazy)]:
                self._drop(name)
        if client in self._loaded and self._loaded[client][0] != conditions:
            self._drop(client)
        if client not in self._loaded:
            own = client_data(self._source, config, client, state, omitted)
            while self._loaded and self._bytes + _size(own) > (resources.memory() - WORKING) // (2 * self.sharers):
                self._drop(next(iter(self._loaded)))
            self._loaded[client], self._bytes = (conditions, own), self._bytes + _size(own)
        return self._loaded[client][1]

    def _drop(self, client: str) -> None:
        self._bytes -= _size(self._loaded.pop(client)[1])


def _size(own: ClientData) -> int:
    return sum(rows.x.nbytes + rows.y.nbytes for rows in (own.train, own.held_out))
