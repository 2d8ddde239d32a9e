"""The folder that a site is given: who it is, where the server is, whom to trust, and the model's code."""

import hashlib
import re
import shutil
from pathlib import Path

from fedunlearn.deployment.authority import AUTHORITY
from fedunlearn.deployment.config import SiteConfig
from fedunlearn.deployment.model_code import CODE, LEFT_OUT
from fedunlearn.errors import Refused
from fedunlearn.storage import disk

CONFIG, NODE_KEY = "site.toml", "node.key"


def folder_name(client: str) -> str:
    """Name a client's bundle folder. Ids are users' text, so only the plainest stand as they are.

    >>> folder_name("st-mary"), folder_name("../St. Mary's")
    ('st-mary', 'st-mary-s.c16010d0')
    """
    plain = re.sub(r"[^a-z0-9_]+", "-", client.lower())[:40].strip("-") or "site"
    return plain if plain == client else f"{plain}.{hashlib.sha256(client.encode()).hexdigest()[:8]}"


def write(path: Path, deployment: Path, config: SiteConfig, private_key: bytes | None) -> None:
    """Write a site's bundle. Any state of a site that runs from this very folder is kept."""
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    shutil.copyfile(deployment / AUTHORITY, path / AUTHORITY)
    shutil.copytree(deployment / CODE, path / CODE, ignore=LEFT_OUT, dirs_exist_ok=True)
    if private_key:
        disk.write(path / NODE_KEY, private_key)
    config.write(path / CONFIG)


def read(path: Path) -> SiteConfig:
    for name in (CONFIG, AUTHORITY):
        if not (path / name).is_file():
            raise Refused(f"{path} is not a site's bundle: it has no {name}. The server's operator makes them.")
    return SiteConfig.read(path / CONFIG)
