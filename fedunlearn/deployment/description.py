"""The one exchange that comes before a run exists: what a site's data looks like."""

from fedunlearn.messages import Task
from fedunlearn.settings.definition import Settings


class Describe(Task):
    message_type = "query.describe"
    settings: Settings
    excluded_rows: tuple[str, ...] = ()
