"""The commands that make or take requests: `forget`, `restore`, `commit`, `serve` and `token`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

import fedunlearn
from fedunlearn.cli.options import (
    ClassLabel,
    Clients,
    EngineName,
    Json,
    RequestId,
    RunOrUrl,
    RunPath,
    Samples,
    Subjects,
    SubjectsFile,
    open_federation,
    people,
)
from fedunlearn.cli.receipt import show


class WithMethodOptions(TyperCommand):
    """A command that also takes a method and its options. They are looked up late, so that others start fast."""

    def get_params(self, ctx: Any) -> list[Any]:
        from fedunlearn.methods.table import METHOD_HELP, RequestOptions

        helps = {"method": METHOD_HELP} | {name: info.description for name, info in RequestOptions.model_fields.items()}
        taken = {parameter.name for parameter in self.params}
        self.params += [
            TyperOption(param_decls=[f"--{name}"], help=text, metavar="VALUE", expose_value=False, callback=_keep)
            for name, text in helps.items()
            if name not in taken
        ]
        return super().get_params(ctx)


def _keep(context: Any, parameter: Any, value: str | None) -> None:
    context.meta.setdefault("options", {})[parameter.name] = value


def forget(
    context: typer.Context,
    run: RunOrUrl,
    client: Clients = None,
    samples: Samples = None,
    subject: Subjects = None,
    subjects: SubjectsFile = None,
    label: ClassLabel = None,
    transfer_rows: Annotated[Path | None, Option(metavar="FILE", help="Rows of the transfer set.")] = None,
    reference: Annotated[str | None, Option(metavar="TEXT", help="Your own ticket, kept in the receipt.")] = None,
    hold: Annotated[bool, Option("--hold", help="Keep the old state until `commit`, so `restore` can undo.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Report the work, and change nothing.")] = False,
    engine: EngineName = "local",
    app: Annotated[Path | None, Option(metavar="DIR", help="A wrapped run's Flower app, to simulate for this.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Take clients, people, rows or a class out of the model, and print the signed receipt."""
    from fedunlearn.settings.record_ids import read_ids
    from fedunlearn.storage.forget_request import ForgetRequest
    from fedunlearn.storage.naming import in_callers_words

    wanted = ForgetRequest.checked(
        clients=client or None, samples=samples and read_ids(samples), label=label,
        subjects=people(subject, subjects), transfer_rows=transfer_rows and read_ids(transfer_rows),
        reference=reference, hold=hold, dry_run=dry_run, **context.meta["options"],
    )  # fmt: skip
    with redirect_stdout(sys.stderr):  # users' models and Ray may print
        federation = open_federation(run, engine, app)
        if not (yes or dry_run or hold) and sys.stdin.isatty():
            plan = federation.submit(wanted.model_copy(update={"dry_run": True}))
            if plan.state == "dry-run" and plan.guarantee != "suppressed":
                question = f"Erase {plan.target} with {plan.method}? This cannot be undone."
                typer.confirm(" ".join([question, *(plan.qualifications or ())]), abort=True, err=True)
        receipt = federation.answer(wanted)
    show(receipt, json)
    if not json and receipt.found and 0 < len(receipt.found.nowhere) < len(receipt.target.subjects or ()):
        print("nowhere ", in_callers_words(", ".join(receipt.found.nowhere), federation.stored_names(wanted.target)))


def restore(run: RunOrUrl, request_id: RequestId, json: Json = False) -> None:
    """Lift a suppression, or undo an erasure that is on hold."""
    with redirect_stdout(sys.stderr):
        receipt = open_federation(run).restore(request_id)
    show(receipt, json)


def commit(run: RunOrUrl, request_id: RequestId, json: Json = False) -> None:
    """End an erasure's hold, and delete the old state for good."""
    show(open_federation(run).commit(request_id), json)


def serve(
    run: RunPath,
    host: Annotated[str, Option(help="Any address but loopback needs TLS.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 8470,
    certificate: Annotated[str, Option(metavar="FILE", help="A PEM certificate chain, for TLS.")] = "",
    key: Annotated[str, Option(metavar="FILE", help="Its private key.")] = "",
    engine: EngineName = "local",
) -> None:
    """Take requests over HTTP for a run that is not training."""
    fedunlearn.Run(run, engine).serve(f"{host}:{port}", certificate, key)


def token(
    run: RunPath,
    client: Annotated[str, Option(metavar="ID", help="The client that it is for.")],
    revoke: Annotated[bool, Option("--revoke", help="End all of that client's tokens instead.")] = False,
) -> None:
    """Print a new token with which one client can ask for its own erasure."""
    from fedunlearn.storage import tokens
    from fedunlearn.storage.folder import RunFolder

    folder = RunFolder(run)
    print(f"Tokens revoked: {tokens.revoke(folder, client)}." if revoke else tokens.issue(folder, client))
