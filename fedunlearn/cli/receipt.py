"""Prints a receipt for the terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedunlearn.storage.request import Found, Request


def show(receipt: Request, json: bool) -> None:
    if json:
        print(receipt.model_dump_json())
    elif receipt.state == "dry-run":
        print(f"Would forget {receipt.target} with {receipt.method} ({receipt.guarantee}). Nothing was changed.")
        show_found(receipt.found)
        for name, value in receipt.details.items():
            print(f"  {name.replace('_', ' ')}: {value}")
        _show_qualifications(receipt)
    else:
        print(_headline(receipt), *(receipt.details[n] for n in ("note", "hold") if n in receipt.details), sep="\n")
        show_found(receipt.found)
        if estimate := receipt.details.get("estimated_kl"):
            print(f"estimate the model's outputs lie a KL divergence of about {estimate:.2g} from retraining's")
        _show_qualifications(receipt)
        print(f"model    {receipt.model_after}\nreceipt  {receipt.id}")


def show_found(found: Found | None) -> None:
    for client, own in found.clients.items() if found else ():
        rounds = f"{own.trained_rows:,} trained on in rounds {own.first_round} to {own.last_round}"
        print(f'found    "{client}": {own.rows:,} row(s), {rounds if own.first_round else "never trained on"}')
    if found and found.transfer_rows:
        print(f"found    the transfer set: {found.transfer_rows:,} row(s)")


def _show_qualifications(receipt: Request) -> None:
    for sentence in receipt.qualifications or ():
        print(f"note     {sentence}")


def _headline(receipt: Request) -> str:
    if receipt.action == "restore":
        return f"Restored {receipt.target}: request {receipt.refers_to} is no longer in force."
    if receipt.action == "commit":
        return f"Committed request {receipt.refers_to}: the old state is erased from disk."
    if receipt.outcome == "never-trained-on":
        return f"Never trained on: no round has used {receipt.target}, and none will."
    if receipt.guarantee == "suppressed":
        advice = "use --method retrain" if receipt.target.label else "ask again without --method"
        return f"Suppressed, not erased: the weights still hold {receipt.target}. To erase it, {advice}."
    share = receipt.client_work
    work = f"{receipt.client_rounds} client rounds" if share is None else f"{share:.0%} of retraining's client work"
    return f"Forgot {receipt.target} with {receipt.method} ({receipt.guarantee}) in {receipt.seconds} s and {work}."
