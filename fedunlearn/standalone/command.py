"""The command line of an export's `predict.py`."""

import argparse
import sys
from pathlib import Path

from . import answers
from .answers import Predictions
from .errors import Refused
from .predictor import CHOICES, Predictor
from .readers import names_an_image


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict with the exported model, and print the answers as CSV.")
    add = parser.add_argument
    add("files", nargs="*", metavar="DATA", help="a data file, image files, a folder of images, or - to read CSV")
    add("--row", action="append", help="one CSV row of the model's columns; or, repeated, a header and its rows")
    add("--text", action="append", help="a text; it may be repeated")
    add("--out", type=Path, metavar="FILE", help="a .csv or .npy file to write the answers to")
    add("--set", action="append", default=[], metavar="data.KEY=VALUE", help=f"KEY is one of {', '.join(CHOICES)}")
    options = parser.parse_intermixed_args()
    if sum(map(bool, (options.files, options.row, options.text))) != 1:
        parser.error("give one of DATA, --row and --text")
    if options.out and options.out.suffix.lower() not in answers.SUFFIXES:
        parser.error(f"the name of --out must end in {' or '.join(answers.SUFFIXES)}")
    try:
        found = _predict(options)
        if options.out:
            found.save(options.out)
        else:
            found.write_csv(sys.stdout)
    except (Refused, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


def _predict(options: argparse.Namespace) -> Predictions:
    pairs = (setting.removeprefix("data.").partition("=") for setting in options.set)
    model = Predictor(Path(__file__).parents[1], **{name: value for name, _, value in pairs})
    if (options.out.suffix.lower() if options.out else ".csv") not in (allowed := answers.suffixes(model.schema)):
        raise Refused(f"this model's answers do not fit in CSV. Give --out a name that ends in {allowed[0]}.")
    if options.text and not model.schema.tokens:
        raise Refused("this model does not read text. Give it a file or a --row.")
    if options.row or options.files == ["-"]:
        return model.predict_csv("\n".join(options.row) if options.row else sys.stdin.buffer.read())
    if len(options.files) > 1 and (model.schema.columns or not all(map(names_an_image, options.files))):
        raise Refused("only images can be given several at a time. Name one file.")
    return model.predict(options.text or (options.files if len(options.files) > 1 else options.files[0]))
