"""`python -m fedunlearn.strategies.deployed FOLDER LINK_PORT GATE_PORT SECRET`: run the ServerApp."""

import sys
from pathlib import Path

from fedunlearn.deployment.authority import AUTHORITY
from fedunlearn.deployment.supervisor import supervised
from fedunlearn.flower.unpublished.link import Link
from fedunlearn.strategies.deployed.server_app import app
from fedunlearn.system.processes import wait_for_port

if __name__ == "__main__":
    folder, link_port, gate_port, secret = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    with supervised(secret):
        wait_for_port(link_port)
        link = Link(f"127.0.0.1:{link_port}", (folder / AUTHORITY).read_bytes(), secret.read_bytes())
        app(link, link.context(folder, gate_port))
