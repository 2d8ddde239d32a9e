"""The one exchange that comes before a run exists: what a site's data looks like."""

from fedunlearn.data.schema import Schema
from fedunlearn.messages import Body, Task
from fedunlearn.settings.definition import Settings


class Describe(Task):
    message_type = "query.describe"
    settings: Settings


class Described(Body):
    parts: list[Schema]
    """Without the names of the files, which are the site's own business."""
