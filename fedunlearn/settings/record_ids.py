"""Files that name rows: one record id a line."""

from pathlib import Path

from fedunlearn.errors import Refused


def read_ids(path: Path) -> list[str]:
    try:
        ids = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as that, with one record id a line.") from None
    if not ids:
        raise Refused(f"{path} names no rows. Put one record id on each line.")
    return ids
