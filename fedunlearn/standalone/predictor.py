"""Predicting from raw input with an exported folder."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from . import contents, delimited, image_folders, inputs, readers
from .answers import Predictions
from .columns import from_arrow
from .errors import Refused
from .schema import Encoding, Reading
from .table import ImageFiles, Table

CHOICES = {
    "header": ("auto", "yes", "no"),
    "separator": ("auto", ",", ";", "|", "tab", "space"),
    "quotes": ("auto", "yes", "no"),
    "decimal": ("auto", ".", ","),
    "sheet": None,
}
"""The settings in which a file may differ from those that the run was trained on, and their values."""


class Predictor:
    """An exported model; by default, the one that this file came with. `settings` are those of `CHOICES`."""

    def __init__(self, folder: str | Path = Path(__file__).parents[1], **settings: str) -> None:
        folder = Path(folder).absolute()
        for name, value in settings.items():
            if name not in CHOICES:
                raise Refused(f'an export has no setting "{name}". It has {", ".join(CHOICES)}.')
            if value not in (allowed := CHOICES[name] or (value,)):
                raise Refused(f'{name} cannot be "{value}". It is one of {json.dumps(allowed)}.')
        about = _checked(folder)
        self.run, self.round, self.model_sha256 = about["run"], about["round"], about["model_sha256"]
        self._settings, schema = about["data"] | settings, _with_attributes(about["schema"])
        if schema.tokens and schema.tokens.tokenizer:
            schema.tokens.tokenizer = str(folder)
        schema.processor = schema.processor and str(folder)
        self.schema = cast(Encoding, schema)
        self._batch: int = about["batch"]
        self.classes = self.schema.classes
        with (folder / contents.MODEL).open("rb") as file:
            self._model = torch.export.load(file).module()

    def predict(self, data: Any) -> Predictions:
        """Predict for a file, a folder of images, a list of texts or of image files, records, columns or an array."""
        if not isinstance(data, str | Path):
            return self._predict(readers.from_memory(data, self._reading(), self.schema))
        if not (path := Path(data)).is_dir():
            found = readers.read_file(path, self._reading())
            return self._predict(found.test or found.rows)
        if not (files := image_folders.all_images(path)):
            raise Refused(f"{path} holds no images. Name one file of {readers.FORMATS}.")
        return self._predict(image_folders.image_table(path, files))

    def predict_csv(self, text: str | bytes) -> Predictions:
        """Predict for the contents of a CSV file. One line alone is a row of the model's columns, in their order."""
        raw, origin = text.encode(errors="surrogatepass") if isinstance(text, str) else text, Path("the CSV text")
        alone, names = len(raw.strip().splitlines()) == 1, [column.name for column in self.schema.columns]
        data = self._reading(header="no") if alone else self._reading()
        cells, named = delimited.split(origin, raw, data)
        if alone and cells.num_columns == len(names):
            cells, named = cells.rename_columns(names), True
        return self._predict(from_arrow(str(origin), cells, data, named))

    def _reading(self, **changes: str) -> Reading:
        return cast(Reading, _with_attributes(self._settings | changes))

    def _predict(self, table: Table) -> Predictions:
        batches = [slice(start, start + self._batch) for start in range(0, len(table), self._batch)]
        schema = self.schema
        if not len(table):
            made_up = np.zeros((1, *schema.shape), np.int64 if schema.kind == "integer" else np.float32)
            found = [self._outputs(made_up)[:0]]
        elif isinstance(table.x, ImageFiles) or schema.processor:  # decoded, they may not fit in memory together
            found = [self._outputs(inputs.encode(part, part.x, schema)) for part in map(table.take, batches)]
        else:
            x = inputs.encode(table, table.x, schema)
            found = [self._outputs(x[rows]) for rows in batches]
        return Predictions(np.concatenate(found), schema, None if table.numbered else table.ids)

    @torch.no_grad()
    def _outputs(self, x: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self._model(torch.from_numpy(x)).numpy())


def _checked(folder: Path) -> dict[str, Any]:
    if not (about := contents.read(folder)):
        raise Refused(f"{folder} is no export: its {contents.FILE} is missing or damaged.")
    if about[contents.MARK] != contents.FORMAT:
        raise Refused(f"{folder} was exported in another format. Use the predict.py that is in it.")
    if not (model := folder / contents.MODEL).is_file() or contents.sha256(model) != about["files"][contents.MODEL]:
        raise Refused(f"{model} is missing, or is not the file that was exported. Copy the whole folder again.")
    return about


def _with_attributes(value: Any) -> Any:
    """Turn JSON's objects into ones with attributes, and its lists into tuples."""
    if isinstance(value, dict):
        return SimpleNamespace(**{name: _with_attributes(inner) for name, inner in value.items()})
    return tuple(map(_with_attributes, value)) if isinstance(value, list) else value
