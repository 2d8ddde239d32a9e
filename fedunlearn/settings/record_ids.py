"""Files that name rows: one record id a line."""

import io
import itertools
from pathlib import Path

from fedunlearn import limits
from fedunlearn.errors import Refused


def read_ids(path: Path) -> list[str]:
    try:
        lines = (line.strip() for line in io.StringIO(limits.read_text(path, 64 * limits.MIB), newline=None))
        ids = list(itertools.islice(filter(None, lines), limits.MOST_IDS + 1))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as that, with one record id a line.") from None
    if not ids:
        raise Refused(f"{path} names no rows. Put one record id on each line.")
    if len(ids) > limits.MOST_IDS:
        raise Refused(f"{path} names more than {limits.MOST_IDS:,} rows. Split it into several requests.")
    return ids
