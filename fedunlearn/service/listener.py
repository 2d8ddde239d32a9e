"""The service's socket. It is opened before any other work, so that a bad address changes nothing."""

import ipaddress
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.storage import tokens
from fedunlearn.system.console import event, logger, structure_log

if TYPE_CHECKING:
    from fedunlearn.service.api import RequestQueue


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    certificate: str | None
    key: str | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http{'s' if self.certificate else ''}://{f'[{host}]' if ':' in host else host}:{port}"

    @contextmanager
    def serving(self, queue: RequestQueue) -> Iterator[None]:
        """Answer calls on a thread, for as long as the block lasts."""
        import uvicorn

        from fedunlearn.service.api import build

        structure_log()
        app, url = build(queue, tokens.operator_token(queue.folder)), self.url
        config = uvicorn.Config(
            app, ssl_certfile=self.certificate, ssl_keyfile=self.key, log_config=None, access_log=False,
            ws="none", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=2,
        )  # fmt: skip
        config.load()
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self.socket],), name="service", daemon=True)
        thread.start()
        logger.info(
            "Serving on %s. The operator's token is %s where that is set, or else in %s.",
            *(url, tokens.VARIABLE, queue.folder.path / tokens.OPERATOR_FILE),
            extra=event("serving", url=url),
        )
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def listening(settings: Settings) -> Iterator[Listener | None]:
    """Open the socket that `serve` names, if it names one."""
    if not settings.serve:
        yield None
        return
    host, colon, port = settings.serve.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise Refused(f'serve must be "HOST:PORT", such as "127.0.0.1:8470", not "{settings.serve}".')
    certificate, key = settings.serve_certificate or None, settings.serve_key or None
    try:
        if certificate or key:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key)
    except OSError as error:
        raise Refused(f"cannot use the certificate {certificate} with the key {key}: {error}.") from None
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=socket.SOCK_STREAM)[0]
        if not certificate and not ipaddress.ip_address(address[0]).is_loopback:
            raise Refused(
                f"serving on {host} needs TLS, or tokens would cross the network in the clear. "
                "Set serve-certificate and serve-key, or serve on 127.0.0.1."
            )
        opened = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Refused(f"cannot serve on {settings.serve}: {error}.") from None
    with opened:
        yield Listener(opened, certificate, key)
