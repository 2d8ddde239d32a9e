"""Who may call the service: the operator, and clients that may ask for their own erasure."""

import hashlib
import hmac
import os
import secrets

from fedunlearn.errors import NotFound, Refused
from fedunlearn.storage import disk
from fedunlearn.storage.folder import RunFolder

VARIABLE, OPERATOR_FILE = "FEDUNLEARN_TOKEN", "operator-token"


def operator_token(folder: RunFolder) -> str:
    """Read the environment's token, or else the run's own, which is the only token stored as it is."""
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    path = folder.path / OPERATOR_FILE
    if not path.exists():
        disk.write(path, secrets.token_urlsafe(32).encode())
    if not (token := path.read_text().strip()):
        raise Refused(f"{path} is empty. Delete it, and a new token is made.")
    return token


def issue(folder: RunFolder, client: str) -> str:
    """Make a new token for one client. Only its hash is kept, so it cannot be shown again."""
    folder.exclusions().require(client)
    name = secrets.token_hex(8)
    token = f"{name}.{secrets.token_urlsafe(32)}"
    folder.database.execute("INSERT INTO tokens VALUES (?, ?, ?)", name, _hash(token), client)
    return token


def revoke(folder: RunFolder, client: str) -> int:
    """End all of a client's tokens, at once, and return how many there were."""
    folder.exclusions().require(client)
    if count := len(folder.database.execute("DELETE FROM tokens WHERE client = ? RETURNING id", client)):
        return count
    raise NotFound(f'client "{client}" has no token.')


def client_of(folder: RunFolder, token: str) -> str | None:
    rows = folder.database.execute("SELECT sha256, client FROM tokens WHERE id = ?", token.partition(".")[0])
    return next((client for digest, client in rows if hmac.compare_digest(digest, _hash(token))), None)


def same(token: str, other: str) -> bool:
    """Compare two tokens, in a time that depends on neither."""
    return hmac.compare_digest(_hash(token), _hash(other))


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
