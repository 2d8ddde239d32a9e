"""What a run is: its resolved settings and its roster, from `run.json`, and its schema and layout, from the ledger."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedunlearn.core.keyed_ids import hashed
from fedunlearn.core.schema import Label
from fedunlearn.errors import Refused
from fedunlearn.settings import moving
from fedunlearn.settings.loading import Experiment
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage import format_1

FORMAT = 3
IN_THE_LEDGER = {"data", "layout"}
"""The parts of the config that an erasure can change, in the same transaction as the model."""


class Manifest(BaseModel, frozen=True, populate_by_name=True, serialize_by_alias=True):
    format: int = FORMAT
    config: RunConfig = Field(alias="brief")
    location: Path | None = None
    """Where the run folder was when the config's paths were written."""
    clients: tuple[str, ...]
    """The roster, excluded clients too."""
    empty: tuple[str, ...] = ()
    excluded_rows: dict[str, tuple[str, ...]] = {}
    excluded_subjects: tuple[str, ...] = ()
    excluded_transfer_rows: tuple[str, ...] = ()
    """With the two above, what the `exclude` settings' files named at the start. They are stored as keyed hashes."""
    test_classes: tuple[Label, ...] | None = None
    """The labels of the server's own rows. Format 1 did not record them."""
    unsplittable: str | None = None
    """Why the model cannot be split into features and a classifier, if it cannot."""
    deployed: bool = False
    """Whether the clients are real sites, which only the deployed server can reach."""
    wrapped: bool = False
    """Whether the ClientApp is a user's own, which can train and do nothing else."""

    def with_config(self, **changes: object) -> Manifest:
        return self.model_copy(update={"config": RunConfig.model_validate(dict(self.config) | changes)})

    def with_ids_hashed(self, key: str) -> Manifest:
        hashes = {
            "excluded_rows": {client: tuple(hashed(ids, "record", key)) for client, ids in self.excluded_rows.items()},
            "excluded_subjects": tuple(hashed(self.excluded_subjects, "subject", key)),
            "excluded_transfer_rows": tuple(hashed(self.excluded_transfer_rows, "record", key)),
        }
        return self.model_copy(update=hashes)

    def file_contents(self) -> bytes:
        return self.model_dump_json(indent=1, exclude={"config": IN_THE_LEDGER}).encode()


def parse(path: Path, from_ledger: dict[str, Any] | None) -> Manifest:
    """Read a manifest, with its paths as they are from where the folder now lies."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise Refused(
                f"{path.parent} is in format {fields['format']}, and this version of FedUnlearn reads up to "
                f"format {FORMAT}. Upgrade FedUnlearn."
            )
        if fields["format"] == 1:
            format_1.upgrade(fields["brief"])
        elif from_ledger is None:
            raise Refused(f"the ledger of {path.parent} is damaged: it has no schema. Restore it from a backup.")
        # Until there was a setting, quotes enclosed cells in every file. Read another way, it would have other rows.
        fields["brief"]["settings"]["data"].setdefault("quotes", "yes")
        manifest = Manifest.model_validate(fields | {"brief": fields["brief"] | (from_ledger or {})})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refused(f"{path} is damaged: {error}") from None
    if manifest.location in (None, path.parent):
        return manifest
    assert manifest.location
    moved = moving.follow(Experiment(manifest.config.settings, manifest.config.home), manifest.location, path.parent)
    return manifest.with_config(settings=moved.settings, home=moved.home)
