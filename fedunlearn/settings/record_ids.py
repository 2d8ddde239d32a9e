"""Files that name rows or people: one id a line."""

import io
import itertools
import re
from pathlib import Path

from fedunlearn.core.limits import MAX_IDS
from fedunlearn.errors import Refused
from fedunlearn.standalone import resources

SEPARATORS = ",;|\t"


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


def read_subjects(path: Path) -> list[str]:
    """Read people's ids from a list, or a table of one column. A wrong id would be nobody's, and so pass unnoticed."""
    subjects = []
    for number, line in enumerate(filter(None, (line.strip(SEPARATORS + " ") for line in read_ids(path))), 1):
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', line):
            subjects.append(quoted[1].replace('""', '"').strip())
        elif set(line).isdisjoint(SEPARATORS + '"'):
            subjects.append(line)
        else:
            raise Refused(
                f"{path}: entry {number} seems to have several columns. Put one person's id on each line, in double "
                "quotes if it holds a comma, a semicolon, a bar or a tab."
            )
    if not any(subjects):
        raise Refused(f"{path} names nobody. Put one person's id on each line.")
    return list(filter(None, subjects))
