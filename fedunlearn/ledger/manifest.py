"""`run.json`: the format version, the resolved settings, and what was fixed at the start."""

import json
from pathlib import Path

from pydantic import BaseModel

from fedunlearn.data.schema import Schema
from fedunlearn.errors import Refused
from fedunlearn.models.layout import Layout
from fedunlearn.settings.definition import Settings

FORMAT = 1


class Brief(BaseModel, frozen=True):
    """What every client is told about the run."""

    run: str
    """A random id, so that receipts and clients' own records cannot be taken for another run's."""
    settings: Settings
    home: Path
    data: Schema
    layout: Layout


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    brief: Brief
    clients: tuple[str, ...]
    """The roster, excluded clients too."""
    empty: tuple[str, ...] = ()
    excluded_rows: dict[str, tuple[str, ...]] = {}
    excluded_transfer_rows: tuple[str, ...] = ()
    """These two are what the `exclude` settings' files named at the start."""
    unsplittable: str | None = None
    """Why FedUP cannot put a filter into this model, if it cannot."""
    deployed: bool = False
    """Whether the clients are real sites, which only the deployed server can reach."""
    wrapped: bool = False
    """Whether the ClientApp is a user's own, which can train and do nothing else."""


def parse(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise Refused(
                f"{path.parent} is in format {fields['format']}, and this version of FedUnlearn reads up to "
                f"format {FORMAT}. Upgrade FedUnlearn."
            )
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise Refused(f"{path} is damaged: {error}") from None
