"""`fedunlearn status`."""

from collections import defaultdict
from typing import TYPE_CHECKING

from fedunlearn.cli.options import Json, RunOrUrl, is_url, open_federation

if TYPE_CHECKING:
    from fedunlearn.storage.status import Status


def status(run: RunOrUrl, json: Json = False) -> None:
    """Show a run's rounds, model, clients and requests."""
    from fedunlearn.storage import status as ledger
    from fedunlearn.storage.folder import RunFolder

    # A folder is read directly, which spares the import of torch.
    show(open_federation(run).status() if is_url(run) else ledger.read(RunFolder(run)), json)


def show(run: "Status", json: bool) -> None:
    if json:
        print(run.model_dump_json())
        return
    groups = defaultdict(list)
    for client, state in run.clients.items():
        groups["no data" if state == "active" and client in run.empty_clients else state].append(client)
    lines = [("rounds", f"{run.rounds} of {run.strategy}"), ("model", str(run.model_sha256))]
    lines += [("accuracy", f"{run.accuracy:.1%}")] if run.accuracy is not None else []
    lines += [(state, ", ".join(clients)) for state, clients in groups.items()]
    lines += [(name.replace("_", " "), str(value)) for name, value in run.details.items()]
    if run.dropped_replies:
        last = max(run.dropped_replies, key=lambda reply: reply.round)
        lines.append(
            (
                "dropped",
                f'{len(run.dropped_replies)} replies; in round {last.round}, "{last.client}": {last.reason}',
            )
        )
    lines += [
        (
            "request",
            f"{r.id}  {r.state}  {r.action} {r.target}  {r.method}  {r.error or r.waits_for or r.guarantee or ''}",
        )
        for r in run.requests
    ]
    for name, text in lines:
        print(f"{name:10} {text}")
