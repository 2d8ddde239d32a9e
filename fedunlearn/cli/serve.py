"""`fedunlearn serve`."""

from typing import Annotated

from typer import Option

import fedunlearn
from fedunlearn.cli.options import EngineName, RunPath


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
