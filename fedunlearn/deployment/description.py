"""The task that asks a site what its data looks like. It is the one exchange that comes before a run exists."""

from fedunlearn.core.messages import ClientTask, Described
from fedunlearn.core.omitted import RowNames
from fedunlearn.settings.definition import Settings


class Describe(ClientTask[Described]):
    message_type, reply = "query.describe", Described
    settings: Settings
    excluded: RowNames = RowNames()
