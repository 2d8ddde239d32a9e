"""What an export tells the person who gets it."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from fedunlearn.core.schema import Schema
from fedunlearn.data.prompts import AFTER_PROMPT
from fedunlearn.standalone import answers

SCRIPT = '''"""Predicts with the model in this folder. See README.md, or run it with --help."""

from standalone.command import main
from standalone.errors import Refused
from standalone.predictor import Predictor

__all__ = ["Predictor", "Refused"]

if __name__ == "__main__":
    main()
'''

ORIGIN = """\
| | |
|---|---|
| run | `{run}` |
| round | {round} |
| `model_sha256` | `{model_sha256}` |

A later erasure from that run does not reach this copy. Its holder must then delete it, and get a new export.
"""
PAGE = """\
# An exported model

This folder predicts from raw input. It needs Python 3.14 or later and the packages in `requirements.txt`.

{origin}{suppressed}
## Use

```sh
pip install -r requirements.txt
python predict.py {argument}{out}
```

It gives {gives}. `--help` lists the other inputs and options.

```python
from predict import Predictor  # with this folder on sys.path

answers = Predictor().predict({value})
print(answers.labels, answers.values)
```

## The model

{takes}

Its {outputs}, in the order of `values`:

    {names}

`model.pt2` maps encoded rows to those values, and `standalone/` is the code that read and encoded the training data.
Torch may run code while it loads a model, so use an export only from someone whom you trust.
{pretrained}"""
LANGUAGE_PAGE = """\
# An exported language model

This folder holds the model, with any adapters merged in, and its tokenizer. It needs `torch` and `transformers`.

{origin}
## Use

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("."), AutoTokenizer.from_pretrained(".")
given = tokenizer({prompt}, return_tensors="pt")
written = model.generate(**given, max_length={length})[0, given.input_ids.shape[1] :]
print(tokenizer.decode(written, skip_special_tokens=True))
```
"""
SUPPRESSED = """
The run had a request in force that suppresses its target. `model.pt2` has the filter that does so, but the weights
behind it were not changed, and whoever holds this folder can read them.
"""
PRETRAINED = """
`transformers.AutoModel.from_pretrained` opens this folder. That gives the encoder as it was trained, with any adapters
merged in. The classifier is only in `model.pt2`.
"""
MEMBERS = "The model is an ensemble of {0} such encoders. The others are in `member-2` to `member-{0}`.\n"


def page(about: Mapping[str, Any], schema: Schema, suppressed: bool, encoders: int) -> str:
    """Write the README. Users' names of classes and columns stand in blocks of code, so that they stay text."""
    columns = _line([column.name for column in schema.columns])
    if schema.tokens:
        argument, value = '--text "your text"', '["your text"]'
        takes = f"It takes a text, or a table with these columns:\n\n    {columns}"
    elif schema.columns:
        argument, value = "rows.csv", '"rows.csv"'
        takes = f"It takes a table with these columns, and ignores any others:\n\n    {columns}"
    elif schema.resized or schema.processor:
        argument, value, takes = "photo.jpg", '"photo.jpg"', "It takes image files of any size, or a folder of them."
    else:
        argument, value = "rows.npy", '"rows.npy"'
        takes = f"It takes an array of {schema.kind} values, whose rows have the shape {schema.shape}."
    pretrained = PRETRAINED * (encoders > 0) + MEMBERS.format(encoders) * (encoders > 1)
    notes = {"suppressed": SUPPRESSED * suppressed, "pretrained": pretrained}
    form = answers.FORMS[schema.task]
    notes |= {"gives": form.meaning, "out": "" if ".csv" in form.suffixes else " --out answers.npy"}
    notes["outputs"] = "classes" if schema.classes else "targets"
    notes["names"] = _line(schema.classes or [target.name for target in schema.targets])
    return PAGE.format(origin=ORIGIN.format(**about), **notes, argument=argument, value=value, takes=takes)


def language_page(about: Mapping[str, Any], schema: Schema) -> str:
    prompt = f"your prompt{AFTER_PROMPT}" if schema.targets else "the start of a text"
    return LANGUAGE_PAGE.format(origin=ORIGIN.format(**about), prompt=_line(prompt), length=schema.shape[0])


def requirements(schema: Schema, pretrained: bool) -> str:
    """Pin what is installed here, as another version may resize an image or split a word differently."""
    names = ["torch", "numpy", "pyarrow", "pillow"]
    names += ["python-calamine"] * bool(schema.columns) + ["transformers"] * pretrained
    return "".join(f"{name}=={metadata.version(name).partition('+')[0]}\n" for name in names)


def _line(names: object) -> str:
    return json.dumps(names, ensure_ascii=False)
