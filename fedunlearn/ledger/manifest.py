"""What a run is: its resolved settings and its roster, from `run.json`, and its schema and layout, from the ledger."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedunlearn.data.schema import Label, Schema
from fedunlearn.errors import Refused
from fedunlearn.models.layout import Layout
from fedunlearn.settings import moving
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment

FORMAT = 2
IN_THE_LEDGER = {"data", "layout"}
"""The parts of the brief that an erasure can change, in the same transaction as the model."""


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
    location: Path | None = None
    """Where the run folder was when the brief's paths were written."""
    clients: tuple[str, ...]
    """The roster, excluded clients too."""
    empty: tuple[str, ...] = ()
    excluded_rows: dict[str, tuple[str, ...]] = {}
    excluded_transfer_rows: tuple[str, ...] = ()
    """These two are what the `exclude` settings' files named at the start."""
    test_classes: tuple[Label, ...] | None = None
    """The labels of the server's own rows. Format 1 did not record them."""
    unsplittable: str | None = None
    """Why FedUP cannot put a filter into this model, if it cannot."""
    deployed: bool = False
    """Whether the clients are real sites, which only the deployed server can reach."""
    wrapped: bool = False
    """Whether the ClientApp is a user's own, which can train and do nothing else."""

    def with_brief(self, **changes: object) -> "Manifest":
        return self.model_copy(update={"brief": self.brief.model_copy(update=changes)})

    def file_contents(self) -> bytes:
        return self.model_dump_json(indent=1, exclude={"brief": IN_THE_LEDGER}).encode()


def parse(path: Path, from_ledger: dict[str, Any] | None) -> Manifest:
    """With its paths as they are from where the folder now lies."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise Refused(
                f"{path.parent} is in format {fields['format']}, and this version of FedUnlearn reads up to "
                f"format {FORMAT}. Upgrade FedUnlearn."
            )
        if fields["format"] == 1:
            fields["brief"]["data"]["encoder_version"] = 1
            if (section := fields["brief"]["settings"]["lmcleaner"])["curvature"] == "secant":  # its default
                section["curvature"] = "probe"
        elif from_ledger is None:
            raise Refused(f"the ledger of {path.parent} is damaged: it has no schema. Restore it from a backup.")
        manifest = Manifest.model_validate(fields | {"brief": fields["brief"] | (from_ledger or {})})
    except (ValueError, KeyError, TypeError) as error:
        raise Refused(f"{path} is damaged: {error}") from None
    if manifest.location in (None, path.parent):
        return manifest
    assert manifest.location
    moved = moving.follow(Experiment(manifest.brief.settings, manifest.brief.home), manifest.location, path.parent)
    return manifest.with_brief(settings=moved.settings, home=moved.home)
