"""`fedunlearn restore` and `fedunlearn commit`: the two ways in which a reversible request ends."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument

from fedunlearn.cli.options import Json, RunOrUrl, open_federation
from fedunlearn.cli.receipt import show

RequestId = Annotated[str, Argument(help="As its receipt and `status` show it.")]


def restore(run: RunOrUrl, request_id: RequestId, json: Json = False) -> None:
    """Lift a suppression, or undo an erasure that is on hold."""
    with redirect_stdout(sys.stderr):
        receipt = open_federation(run).restore(request_id)
    show(receipt, json)


def commit(run: RunOrUrl, request_id: RequestId, json: Json = False) -> None:
    """End an erasure's hold, and delete the old state for good."""
    show(open_federation(run).commit(request_id), json)
