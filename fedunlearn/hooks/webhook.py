"""Posting events, signed by the Standard Webhooks convention."""

import base64
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path

import httpx
from standardwebhooks.webhooks import Webhook, WebhookAsymmetricSigner

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.hooks.events import Event
from fedunlearn.settings.hooks import FROM_ENVIRONMENT, check_url, is_loopback
from fedunlearn.storage.folder import RunFolder

SECRET_VARIABLE = "FEDUNLEARN_WEBHOOK_SECRET"
SECRET = re.compile(rb"whsec_[A-Za-z0-9+/]{32,}={0,2}")
TIMEOUT_SECONDS = 15


class Poster:
    """Its errors name the receiver's host, and no other part of the URL."""

    def __init__(self, folder: RunFolder) -> None:
        hooks, key = folder.settings.hooks, base64.b64encode(folder.signing_key.private_bytes_raw()).decode()
        self._url, self._secret_file = _url(hooks.webhook or ""), hooks.secret_file
        self._signer = WebhookAsymmetricSigner(f"whsk_{key}")
        # A proxy would take a call to this machine elsewhere.
        mounts = {f"all://{self._url.netloc.decode()}": None} if is_loopback(self._url.host) else None
        self._client = httpx.Client(timeout=TIMEOUT_SECONDS, follow_redirects=False, mounts=mounts)

    def __call__(self, event: Event) -> None:
        body, sent = json.dumps(event, separators=(",", ":")).encode(), datetime.now(UTC)
        signatures = [self._signer.sign(event["run"], event["id"], sent, body)]
        if secret := _secret(self._secret_file):
            signatures.append(Webhook(secret).sign(event["id"], sent, body))
        headers = {
            "content-type": "application/json",
            "webhook-id": event["id"],
            "webhook-timestamp": str(int(sent.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        try:
            with self._client.stream("POST", self._url, content=body, headers=headers) as response:  # it is not read
                status = response.status_code
        except httpx.HTTPError as error:
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""  # others may quote the request
            raise FedUnlearnError(f"{self._url.host} gave no answer ({type(error).__name__}{cause}).") from None
        if not 200 <= status < 300:
            redirect = ", and redirects are not followed" if 300 <= status < 400 else ""
            raise FedUnlearnError(f"{self._url.host} answered {status}{redirect}.")


def _url(setting: str) -> httpx.URL:
    variable = setting.removeprefix(FROM_ENVIRONMENT)
    if not (url := setting if variable == setting else os.environ.get(variable, "").strip()):
        raise Refused(f"the variable {variable}, which hooks.webhook names, is not set.")
    try:
        check_url(url)
        return httpx.URL(url)
    except ValueError as error:
        raise Refused(f"{error}.") from None
    except httpx.InvalidURL:
        raise Refused("the webhook's URL is malformed.") from None


def _secret(file: str | None) -> str | None:
    """Read the shared secret, if there is one. It is read for each event, so that its file can be replaced."""
    try:
        secret = (Path(file).read_bytes() if file else os.environ.get(SECRET_VARIABLE, "").encode()).strip()
    except OSError as error:
        raise Refused(f"hooks.secret-file cannot be read: {error.strerror}.") from None
    if (file or secret) and not SECRET.fullmatch(secret):
        where = "hooks.secret-file" if file else SECRET_VARIABLE
        raise Refused(f'{where} must hold "whsec_" and then 24 random bytes or more, in base64.')
    return secret.decode() or None
