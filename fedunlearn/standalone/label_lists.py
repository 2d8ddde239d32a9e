"""How several labels are written: in one cell, and in `data.label`."""

import csv

SEPARATOR = "|"


def label_names(setting: str | None) -> list[str]:
    """Split `data.label` into columns' names, for a file that has no one column of that name.

    >>> label_names('cough, "rash, red"'), label_names(None)
    (['cough', 'rash, red'], [])
    """
    return [name.strip() for row in csv.reader((setting or "").splitlines(), skipinitialspace=True) for name in row]
