"""The commands that make a run and use its model: `new`, `train`, `status`, `predict` and `export`."""

import shlex
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, Overrides, RunOrUrl, RunPath, is_url, open_federation, overrides
from fedunlearn.core import metrics

if TYPE_CHECKING:
    from fedunlearn.storage.status import Status

PROJECT = Path("experiment.toml")


def new(folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write a small project, with sample data, to put your own data and model in."""
    from fedunlearn.cli.template import write_project

    write_project(folder)
    print(
        f"Wrote a project to {folder}. Its README.md says what to change. To run it as it is:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  fedunlearn train experiment.toml --out runs/first\n"
        "  fedunlearn forget runs/first --client north"
    )


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to make, resume or extend.")],
    experiment: Annotated[
        Path | None, Argument(help="A TOML file of settings. [default: experiment.toml, if here]")
    ] = None,
    settings: Overrides = None,
    engine: EngineName = "local",
    json: Json = False,
) -> None:
    """Train a federation, or go on with one."""
    from fedunlearn.storage.folder import is_run

    if experiment is None and not is_run(out) and PROJECT.is_file():
        experiment = PROJECT
    with redirect_stdout(sys.stderr):  # users' models and Ray may print
        run = fedunlearn.train(experiment, out=out, settings=overrides(settings), engine=engine)
    _show_status(run.status(), json)


def status(run: RunOrUrl, json: Json = False) -> None:
    """Show a run's rounds, model, clients and requests."""
    from fedunlearn.storage import status as stored
    from fedunlearn.storage.folder import RunFolder

    # A folder is read directly, which spares the import of torch.
    _show_status(open_federation(run).status() if is_url(run) else stored.read(RunFolder(run)), json)


def _show_status(run: Status, json: bool) -> None:
    if json:
        print(run.model_dump_json())
        return
    groups = defaultdict(list)
    for client, state in run.clients.items():
        groups["no data" if state == "active" and client in run.empty_clients else state].append(client)
    lines = [("rounds", f"{run.rounds} of {run.strategy}"), ("model", str(run.model_sha256))]
    lines += [(metrics.title(name), metrics.written(name, value)) for name, value in run.metrics.items()]
    lines += [(state, ", ".join(clients)) for state, clients in groups.items()]
    lines += [(name.replace("_", " "), str(value)) for name, value in run.details.items()]
    if run.dropped_replies:
        last = max(run.dropped_replies, key=lambda reply: reply.round)
        reason = f'in round {last.round}, "{last.client}": {last.reason}'
        lines.append(("dropped", f"{len(run.dropped_replies)} replies; {reason}"))
    for r in run.requests:
        outcome = r.error or r.waits_for or r.guarantee or ""
        lines.append(("request", f"{r.id}  {r.state}  {r.action} {r.target}  {r.method}  {outcome}"))
    width = max(10, *(len(name) for name, _ in lines))
    for name, text in lines:
        print(f"{name:{width}} {text}")


def predict(
    run: RunPath,
    data: Annotated[str, Argument(help="A data file. Labels are not needed.")],
    out: Annotated[Path, Option(metavar="FILE", help="An .npy or .csv file to write.")],
) -> None:
    """Write the served model's answer for each row: probabilities, a regression's numbers, or generated text."""
    print(f"Wrote predictions for {len(fedunlearn.Run(run).predict(data, out))} rows to {out}.")


def export(
    run: RunPath,
    target: Annotated[str, Argument(metavar="FOLDER/|FILE", help="A folder, or a .safetensors or .pt2 file.")],
) -> None:
    """Write the served model as a folder that predicts without FedUnlearn, as weights, or as a torch program."""
    fedunlearn.Run(run).export(target)
    print(f"Wrote {target.rstrip('/')}.")
