"""The HTTP client for a federation's service."""

import json
import os
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from fedunlearn.errors import FedUnlearnError, NotFound, Refused
from fedunlearn.service.federation import POLL_SECONDS, Federation, RelatedAction
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.history import ModelHistory, Whereabouts
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.status import Status
from fedunlearn.storage.tokens import VARIABLE

AUTHORITY_VARIABLE = "FEDUNLEARN_CA"
PATIENCE_SECONDS = 120
"""How long a wait goes on while the service is away. The request itself outlasts any restart."""
SEARCH_SECONDS = 3600
"""How long `locate` waits. The sites are asked when the round or the erasure in hand has ended."""


class Unreachable(FedUnlearnError):
    """The error for a call to which no answer came, or the answer was to come back later."""


class Client(Federation):
    """A federation that is reached through its service at `url`.

    `token` defaults to `FEDUNLEARN_TOKEN`, and `ca`, a private authority's certificate, to `FEDUNLEARN_CA`.
    """

    def __init__(self, url: str, token: str | None = None, ca: str | Path | None = None) -> None:
        token, ca = (token or os.environ.get(VARIABLE, "")).strip(), ca or os.environ.get(AUTHORITY_VARIABLE)
        if not token:
            raise Refused(f"{url} needs a token. Put it in {VARIABLE}.")
        try:
            self._http = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=ca) if url.startswith("https") else False,
                timeout=60,
                trust_env=url.startswith("https"),  # a proxy would see a token that is sent in the clear
            )
        except (OSError, ValueError, httpx.InvalidURL) as error:
            raise Refused(f"cannot call {url}{f' with the authority {ca}' if ca else ''}: {error}.") from None

    def status(self) -> Status:
        return Status.model_validate_json(self._call("GET", "/v1/status"))

    def request(self, request_id: str) -> Request:
        return Request.model_validate_json(self._call("GET", _path(request_id)))

    def weights(self) -> bytes:
        """Fetch the served model, as the contents of a safetensors file."""
        return self._call("GET", "/v1/model")

    def history(self) -> ModelHistory:
        return ModelHistory.model_validate_json(self._call("GET", "/v1/history"))

    def trace(self, target: Target) -> Whereabouts:
        body = target.model_dump(mode="json")
        return Whereabouts.model_validate_json(self._call("POST", "/v1/locate", json=body, timeout=SEARCH_SECONDS))

    def certificate_page(self, request_id: str) -> str:
        return self._call("GET", f"{_path(request_id)}/certificate").decode()

    def stored_names(self, target: Target) -> dict[str, str]:
        return dict(json.loads(self._call("POST", "/v1/hashes", json=target.model_dump(mode="json"))))

    def submit(self, wanted: ForgetRequest) -> Request:
        return Request.model_validate_json(self._call("POST", "/v1/requests", json=wanted.model_dump(mode="json")))

    def submit_related(self, action: RelatedAction, request_id: str) -> Request:
        return Request.model_validate_json(self._call("POST", f"{_path(request_id)}/{action}"))

    def wait(self, request_id: str) -> Request:
        heard = time.monotonic()
        while True:
            try:
                if (request := self.request(request_id)).answered:
                    return request
                heard = time.monotonic()
            except Unreachable as error:
                if time.monotonic() - heard > PATIENCE_SECONDS:
                    raise Unreachable(f"{error} Request {request_id} stays queued there.") from None
            time.sleep(POLL_SECONDS)

    def _call(self, method: str, path: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            hint = f" Name its authority in {AUTHORITY_VARIABLE}." if _is_untrusted(error) else ""
            raise Unreachable(f"cannot reach {self._http.base_url}: {error}.{hint}") from None
        if response.is_success:
            return response.content
        ours = response.headers.get("content-type") == "application/json"
        detail = response.json().get("detail") if ours else f"{response.url} answered {response.status_code}."
        kinds = {404: NotFound, 429: Unreachable, 502: Unreachable, 503: Unreachable}
        raise kinds.get(response.status_code, Refused if response.is_client_error else FedUnlearnError)(detail)


def _path(request_id: str) -> str:
    return f"/v1/requests/{quote(request_id, safe='').replace('.', '%2E')}"


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
