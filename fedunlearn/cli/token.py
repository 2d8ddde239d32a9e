"""`fedunlearn token`."""

from typing import Annotated

from typer import Option

from fedunlearn.cli.options import RunPath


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
