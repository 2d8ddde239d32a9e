"""Where the product's own log goes when it runs as a program."""

import json
import logging
from datetime import UTC, datetime


class JsonLines(logging.Formatter):
    """One object a line. Figures are passed to the logger as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {"error": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}))


def log_to_stderr() -> None:
    logger = logging.getLogger("fedunlearn")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def structure_log() -> None:
    """A service's log is read by programs, and records each request. A caller's own logging is left alone."""
    logger = logging.getLogger("fedunlearn")
    if not logger.propagate:
        logger.setLevel(logging.DEBUG)
        for handler in logger.handlers:
            handler.setFormatter(JsonLines())
