"""Prints a receipt for the terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedunlearn.storage.request import Request


def show(receipt: "Request", json: bool) -> None:
    if json:
        print(receipt.model_dump_json())
    elif receipt.state == "dry-run":
        print(f"Would forget {receipt.target} with {receipt.method} ({receipt.guarantee}). Nothing was changed.")
        for name, value in receipt.details.items():
            print(f"  {name.replace('_', ' ')}: {value}")
        _show_qualifications(receipt)
    else:
        print(_headline(receipt), *(receipt.details[n] for n in ("note", "hold") if n in receipt.details), sep="\n")
        if estimate := receipt.details.get("estimated_kl"):
            print(f"estimate the model's outputs lie a KL divergence of about {estimate:.2g} from retraining's")
        _show_qualifications(receipt)
        print(f"model    {receipt.model_after}\nreceipt  {receipt.id}")


def _show_qualifications(receipt: "Request") -> None:
    for sentence in receipt.qualifications or ():
        print(f"note     {sentence}")


def _headline(receipt: "Request") -> str:
    if receipt.action == "restore":
        return f"Restored {receipt.target}: request {receipt.refers_to} is no longer in force."
    if receipt.action == "commit":
        return f"Committed request {receipt.refers_to}: the old state is erased from disk."
    if receipt.guarantee == "suppressed":
        advice = "use --method retrain" if receipt.target.label else "ask again without --method"
        return f"Suppressed, not erased: the weights still hold {receipt.target}. To erase it, {advice}."
    share = receipt.client_work
    work = f"{receipt.client_rounds} client rounds" if share is None else f"{share:.0%} of retraining's client work"
    return f"Forgot {receipt.target} with {receipt.method} ({receipt.guarantee}) in {receipt.seconds} s and {work}."
