"""Where the product's own log goes when it runs as a program."""

import json
import logging
from datetime import UTC, datetime

logger = logging.getLogger("fedunlearn")


def event(name: str, **fields: object) -> dict[str, object]:
    """Make the `extra` of a log record that programs read."""
    return {"fields": {"event": name, **fields}}


class JsonLines(logging.Formatter):
    """Formats each record as a line of JSON. Figures are passed to the logger as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {"error": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}))


def log_to_stderr() -> None:
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def structure_log() -> None:
    """Log JSON lines and each request, for a service whose log programs read. A caller's logging is left alone."""
    if not logger.propagate:
        logger.setLevel(logging.DEBUG)
        for handler in logger.handlers:
            handler.setFormatter(JsonLines())
