"""Reading the transfer set from the server's own file, or from the share of a source that is set aside."""

from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.data import encoding, files
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.settings.run_config import RunConfig


def read_transfer_rows(config: RunConfig) -> tuple[Tensor, seeding.Keys]:
    """Read every transfer row, and its key."""
    settings = config.settings
    if settings.purge.transfer:
        table = files.read_inputs(settings.purge.transfer, settings, config.data)
        return encoding.features(table, config.data)[:], seeding.keys_for(table.ids.tolist())
    if not config.data.source_sha256:
        raise Refused(
            "purge needs rows of the server's own, and never takes them from a client's file. "
            "Name a file of them in purge.transfer; they need no labels."
        )
    if not (rows := open_source(settings, config.home).transfer(config.data)):
        raise Refused("too few transfer rows: none is set aside. Raise purge.transfer-share.")
    return rows.x[:], rows.keys
