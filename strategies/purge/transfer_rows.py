"""Reading the transfer set from the server's own file, or from the share of a source that is set aside."""

from torch import Tensor

from fedunlearn.core import keyed_ids, seeding
from fedunlearn.data import encoding, files, subjects
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.standalone.table import Table


def read_transfer_rows(config: RunConfig, id_key: str = "") -> tuple[Tensor, seeding.Keys, seeding.Keys | None]:
    """Read every transfer row, its key, and what a shard keeps of its subject."""
    table = _table(config)
    people = subjects.keys(table, config.settings.data)
    people = None if people is None else keyed_ids.prefixes(keyed_ids.of_keys(people, "subject", id_key))
    return encoding.features(table, config.data)[:], seeding.keys_for(table.ids.tolist()), people


def _table(config: RunConfig) -> Table:
    settings = config.settings
    if settings.purge.transfer:
        return files.read_inputs(settings.purge.transfer, settings, config.data)
    if not config.data.source_sha256:
        raise Refused(
            "purge needs rows of the server's own, and never takes them from a client's file. "
            "Name a file of them in purge.transfer; they need no labels."
        )
    if not (table := open_source(settings, config.home).transfer(config.data)):
        raise Refused("too few transfer rows: none is set aside. Raise purge.transfer-share.")
    return table
