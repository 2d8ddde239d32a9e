"""The `fedunlearn deploy` commands, which set up and run a federation across machines."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fedunlearn.cli.options import Json, Overrides, overrides
from fedunlearn.errors import Refused

app = Typer(help="Run a federation across machines.", no_args_is_help=True, rich_markup_mode=None)

Folder = Annotated[Path, Argument(metavar="DIR", help="The deployment's folder, on the server.")]
Sites = Annotated[list[str], Option("--site", metavar="ID", help="A site's client id. May repeat.")]
PublicKeys = Annotated[
    list[str] | None,
    Option("--public-key", metavar="ID=FILE", help="A site's own OpenSSH ECDSA key. Other sites get a new key."),
]


@app.command()
def init(
    out: Annotated[Path, Option(metavar="DIR", help="The deployment folder to make.")],
    host: Annotated[list[str], Option(metavar="NAME", help="The server's name or address. Sites call the first.")],
    sites: Sites,
    experiment: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    settings: Overrides = None,
    public_keys: PublicKeys = None,
    port: Annotated[int, Option(help="For sites.")] = 9092,
    service_port: Annotated[int, Option(min=1, max=65535, help="For requests.")] = 8470,
    listen: Annotated[str, Option(metavar="ADDRESS", help="For both ports. [default: every interface]")] = "",
    min_sites: Annotated[int | None, Option(help="Sites that a round needs. [default: all, then most]")] = None,
    include: Annotated[list[Path] | None, Option(metavar="PATH", help="More files that the model needs.")] = None,
    json: Json = False,
) -> None:
    """Make the authority, the server's certificate and settings, and a bundle for each site."""
    from fedunlearn.deployment.config import ServerConfig
    from fedunlearn.deployment.init import create
    from fedunlearn.settings import loading

    listen = listen or ("::" if host[0].count(":") > 1 and "/" not in host[0] else "0.0.0.0")
    config = ServerConfig.checked("options", {"hosts": host, "listen": listen, "port": port, "min-sites": min_sites})
    with redirect_stdout(sys.stderr):  # users' models may print
        wanted = loading.load(experiment, overrides(settings), None, Path.cwd())
        bundles = create(out, wanted, config, service_port, _with_keys(sites, public_keys or []), include or [])
    _show(bundles, json)
    if not json:
        print(f"Start the server with `fedunlearn deploy server {out}`.")


@app.command()
def add(
    folder: Folder,
    sites: Sites,
    public_keys: PublicKeys = None,
    replace: Annotated[bool, Option("--replace", help="Bind known sites to new keys, and end their old ones.")] = False,
    json: Json = False,
) -> None:
    """Add sites, and make their bundles. A running server admits them at once."""
    from fedunlearn.deployment.folder import Deployment

    _show(Deployment(folder).enrol(_with_keys(sites, public_keys or []), replace), json)


@app.command()
def server(folder: Folder) -> None:
    """Run the server: train, take requests, and start again after any crash."""
    from fedunlearn.deployment.folder import Deployment
    from fedunlearn.deployment.server import run

    run(Deployment(folder))


@app.command()
def site(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The folder that the server's operator made.")],
    data: Annotated[Path, Option(metavar="FILE", help="This site's own rows.")],
    key: Annotated[Path | None, Option(metavar="FILE", help="Its private key. [default: BUNDLE/node.key]")] = None,
    state: Annotated[Path | None, Option(metavar="DIR", help="Kept across restarts. [default: BUNDLE/state]")] = None,
    privacy_budget: Annotated[float, Option(help="The most ε that it will ever spend, on any run.")] = 16.0,
    privacy_epsilon: Annotated[float, Option(help="The largest ε of one release or round.")] = 8.0,
    privacy_delta: Annotated[float, Option(help="The largest δ.")] = 1e-5,
    private_only: Annotated[bool, Option("--private-only", help="Refuse to train without privacy noise.")] = False,
) -> None:
    """Run a site: train on its own data for the server, and reconnect after any crash."""
    from fedunlearn.deployment.bundle import NODE_KEY
    from fedunlearn.deployment.config import PrivacyLimits
    from fedunlearn.deployment.site import SitePaths, run

    limits = {"privacy-budget": privacy_budget, "privacy-epsilon": privacy_epsilon, "privacy-delta": privacy_delta}
    limits["private-only"] = private_only
    paths = (bundle, data, key or bundle / NODE_KEY, state or bundle / "state")
    run(SitePaths(*(path.absolute() for path in paths)), PrivacyLimits.checked("options", limits))


@app.command()
def renew(folder: Folder) -> None:
    """Make a new certificate for the server, for the hosts in deployment.toml. Then restart the server."""
    from fedunlearn.deployment.authority import certify_server
    from fedunlearn.deployment.folder import Deployment

    deployment = Deployment(folder)
    print(f"The new certificate is good until {certify_server(deployment.path, deployment.config().hosts):%Y-%m-%d}.")


def _with_keys(sites: list[str], public_keys: list[str]) -> dict[str, Path | None]:
    if repeated := [client for client, count in Counter(sites).items() if count > 1]:
        raise Refused(f'the site "{repeated[0]}" is named twice.')
    files: dict[str, Path | None] = dict.fromkeys(sites)
    for pair in public_keys:
        # An id may itself hold "=", and so may a path.
        client = max((client for client in sites if pair.startswith(f"{client}=")), key=len, default=None)
        if client is None:
            raise Refused(f'--public-key takes ID=FILE, with an ID that --site names, not "{pair}".')
        files[client] = Path(pair.removeprefix(f"{client}=")).expanduser()
    return files


def _show(bundles: dict[str, Path], json: bool) -> None:
    if json:
        print(dumps({"bundles": {client: str(path) for client, path in bundles.items()}}))
        return
    print("Move each bundle to its site, and run `fedunlearn deploy site BUNDLE --data FILE` there:")
    for client, path in bundles.items():
        print(f"  {client}  {path}")
