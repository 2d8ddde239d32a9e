"""The server's programs: nginx on the sites' network, and behind it the ServerApp and Flower's SuperLink."""

import socket
import time
from datetime import timedelta

from fedunlearn.deployment import authority, proxy
from fedunlearn.deployment.config import ServerConfig, address
from fedunlearn.deployment.folder import EXPERIMENT, Deployment
from fedunlearn.deployment.init import check_deployable
from fedunlearn.deployment.supervisor import Group, supervise
from fedunlearn.errors import Refused
from fedunlearn.system.console import logger
from fedunlearn.system.processes import STOP_SECONDS, free_port

RENEWAL_NOTICE = timedelta(days=30)


def run(deployment: Deployment) -> None:
    """Train and answer requests until interrupted."""
    proxy.find()
    supervise(deployment.path, lambda group: _start(deployment, group))


def _start(deployment: Deployment, group: Group) -> None:
    config, settings = deployment.config(), deployment.experiment().settings
    check_deployable(settings)
    if not settings.serve:
        raise Refused(f'a deployed server takes requests over HTTP. Set serve = "HOST:PORT" in {EXPERIMENT}.')
    _check_certificate(deployment)
    _await_port(config)
    link, gate = free_port(), free_port()
    certificate, key = deployment.path / authority.CERTIFICATE, deployment.path / authority.KEY
    # With no --database it keeps everything in memory, so no update is ever in a file of its own.
    group.start_flower(
        "flower-superlink", "--host", "127.0.0.1", "--port", link, "--enable-supernode-auth",
        "--ssl-ca-certfile", deployment.path / authority.AUTHORITY, "--ssl-certfile", certificate, "--ssl-keyfile", key,
    )  # fmt: skip
    group.start("nginx", proxy.command(group.scratch, address(config.listen, config.port), gate, certificate, key))
    group.start_module("fedunlearn.strategies.deployed", deployment.path, link, gate, group.secret)


def _check_certificate(deployment: Deployment) -> None:
    left, advice = authority.time_left(deployment.path), f"`fedunlearn deploy renew {deployment.path}` makes a new one."
    if left < timedelta(0):
        raise Refused(f"the server's certificate has expired. {advice}")
    if left < RENEWAL_NOTICE:
        logger.warning("The server's certificate expires in %d days. %s", left.days, advice)


def _await_port(config: ServerConfig) -> None:
    """Wait until the sites' port is free. The programs of a server that was just killed take a moment to follow it."""
    family = socket.AF_INET6 if config.listen.version == 6 else socket.AF_INET
    deadline = time.monotonic() + STOP_SECONDS
    while True:
        try:
            return socket.create_server((str(config.listen), config.port), family=family).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise Refused(f"cannot listen for sites on {address(config.listen, config.port)}: {error}.") from None
            time.sleep(0.2)
