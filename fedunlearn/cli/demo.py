"""`fedunlearn demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[Path | None, Option(help="The run folder to make. [default: runs/demo]")] = None,
) -> None:
    """Train with a client that plants a backdoor, forget it, and compare with retraining."""
    from fedunlearn.simulations import demo as simulation

    print(simulation.demo(out or simulation.unused(Path("runs/demo")), simulation.EXPERIMENT))
