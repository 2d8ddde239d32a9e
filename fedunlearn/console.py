"""Where the product's own log goes when it runs as a program."""

import logging


def log_to_stderr() -> None:
    logger = logging.getLogger("fedunlearn")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
