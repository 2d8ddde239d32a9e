"""Files that name rows: one record id a line."""

import io
import itertools
from pathlib import Path

from fedunlearn.core.limits import MAX_IDS
from fedunlearn.errors import Refused
from fedunlearn.standalone import resources


def read_ids(path: Path) -> list[str]:
    try:
        lines = (line.strip() for line in io.StringIO(resources.read_text(path, 64 * resources.MIB), newline=None))
        ids = list(itertools.islice(filter(None, lines), MAX_IDS + 1))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as that, with one record id a line.") from None
    if not ids:
        raise Refused(f"{path} names no rows. Put one record id on each line.")
    if len(ids) > MAX_IDS:
        raise Refused(f"{path} names more than {MAX_IDS:,} rows. Split it into several requests.")
    return ids
