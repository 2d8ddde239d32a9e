"""`fedunlearn verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import Json


def verify(
    path: Annotated[Path, Argument(metavar="RUN|RECEIPT.json")],
    public_key: Annotated[Path | None, Option(metavar="FILE", help="[default: the run's own]")] = None,
    head: Annotated[str | None, Option(metavar="HASH", help="A head from before, which must be in the chain.")] = None,
    recompute: Annotated[
        bool, Option("--recompute", help="Redo what the server can redo alone, and compare bytes.")
    ] = False,
    json: Json = False,
) -> None:
    """Check a run's receipts and stored files, or one receipt. Exits with 1 where a check fails."""
    from fedunlearn.serving import verification
    from fedunlearn.storage import receipts

    if not path.is_file():
        verdict = fedunlearn.Run(path).verify(public_key, head, recompute)
    elif public_key:
        verdict = verification.verify_receipt(path, receipts.public_key(public_key))
    else:
        raise fedunlearn.Refused(f"a lone receipt needs --public-key: its run's {receipts.PUBLIC_KEY}.")
    if json:
        print(verdict.model_dump_json())
    elif verdict.ok:
        print(f"Verified. Receipts: {verdict.receipts}. Files: {verdict.files}.\nhead  {verdict.head}")
    if not verdict.ok:
        raise fedunlearn.FedUnlearnError("verification failed:\n  " + "\n  ".join(verdict.problems))
