"""A site's programs: Flower's SuperNode, and the worker that answers its messages."""

import base64
import ssl
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import tomli_w

from fedunlearn.deployment import bundle, keys
from fedunlearn.deployment.authority import AUTHORITY
from fedunlearn.deployment.config import PrivacyLimits, SiteConfig
from fedunlearn.deployment.model_code import CODE
from fedunlearn.deployment.supervisor import Group, supervise
from fedunlearn.errors import Refused
from fedunlearn.system.console import event, logger
from fedunlearn.system.processes import free_port

RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class SitePaths:
    """The paths on the site's machine. The server names none of them."""

    bundle: Path
    data: Path
    key: Path
    state: Path


def run(paths: SitePaths, limits: PrivacyLimits) -> None:
    """Work for the server until interrupted, waiting for it whenever it is away."""
    config = bundle.read(paths.bundle)
    if not paths.data.exists():
        raise Refused(f"there is no file or folder {paths.data}.")
    if not paths.key.exists():
        raise Refused(f'there is no key {paths.key}. Name the private key of "{config.client_id}" with --key.')
    if keys.public_of(paths.key) != config.public_key:
        raise Refused(f'{paths.key} is not the key that "{config.client_id}" is bound to.')
    try:
        trust = ssl.create_default_context(cafile=paths.bundle / AUTHORITY)
    except ssl.SSLError:
        raise Refused(f"{paths.bundle / AUTHORITY} is not a certificate. Copy the bundle again.") from None
    paths.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    supervise(paths.state, partial(_start, paths, config, limits, trust))


def _start(paths: SitePaths, config: SiteConfig, limits: PrivacyLimits, trust: ssl.SSLContext, group: Group) -> None:
    _await_server(config, trust)
    places = {"data": str(paths.data), "state": str(paths.state), "code": str(paths.bundle / CODE)}
    node = {"client-id": config.client_id, "runs": ",".join(config.runs)} | places
    node_config, port = group.scratch / "node.toml", free_port()
    node_config.write_text(tomli_w.dumps(node | limits.model_dump()), encoding="utf-8")
    # It gives up on an absent server soon, since its own waits grow to 20 s and ours do not.
    group.start_flower(
        "flower-supernode", "--superlink", config.server, "--root-certificates", paths.bundle / AUTHORITY,
        "--auth-supernode-private-key", paths.key, "--node-config", node_config, "--port", port, "--max-retries", 2,
    )  # fmt: skip
    group.restart_on_error("flower-supernode")  # after most, it stops calling the server but does not exit
    group.start_module("fedunlearn.clients.site_app", port, group.secret)


def _await_server(config: SiteConfig, trust: ssl.SSLContext) -> None:
    headers = {"flwr-public-key": base64.b64encode(keys.as_pem(config.public_key)).decode()}
    logged = None
    with httpx.Client(base_url=f"https://{config.server}", headers=headers, verify=trust) as server:
        while reason := _why_unavailable(server):
            if reason != logged:
                logger.warning("Waiting for %s: %s", config.server, reason, extra=event("away"))
            logged = reason
            time.sleep(RETRY_SECONDS)
    logger.info('Joining %s as "%s".', config.server, config.client_id, extra=event("joining"))


def _why_unavailable(server: httpx.Client) -> str | None:
    try:
        response = server.post("/v1/fleet/knock")
    except httpx.TransportError as error:
        return str(error) or type(error).__name__
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return "it does not know this site's key. Its operator adds one with `fedunlearn deploy add`."
    return None if response.is_success else f"it is not ready ({response.status_code})."
