"""`fedunlearn forget`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, RunPath

if TYPE_CHECKING:
    from fedunlearn.ledger.request import Request


def forget(
    run: RunPath,
    client: Annotated[list[str] | None, Option(metavar="ID", help="A client to forget. May repeat.")] = None,
    method: Annotated[str | None, Option(help="lmcleaner or retrain. [default: the strongest that is fast]")] = None,
    replay: Annotated[int | None, Option(help="Rounds that lmcleaner runs again for real. [default: 2]")] = None,
    engine: EngineName = "local",
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Take clients out of the model, and print the signed receipt."""
    from fedunlearn.ledger.request import ask_to_forget

    request = ask_to_forget(client or [], method=method, replay=replay)
    with redirect_stdout(sys.stderr):
        federation = fedunlearn.Run(run, engine)
        if not yes and sys.stdin.isatty() and not (plan := federation.consider(request)).finished:
            typer.confirm(f"Erase {plan.target} with {plan.method}? This cannot be undone.", abort=True, err=True)
        receipt = federation.submit(request)
    show(receipt, json)


def show(receipt: "Request", json: bool) -> None:
    if json:
        print(receipt.model_dump_json())
        return
    print(
        f"Forgot {receipt.target} with {receipt.method} ({receipt.guarantee}) in {receipt.seconds} s "
        f"and {receipt.client_rounds} client rounds."
    )
    if note := receipt.details.get("note"):
        print(note)
    print(f"model    {receipt.model_after}\nreceipt  {receipt.id}")
