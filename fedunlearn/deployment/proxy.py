"""Sets up nginx, the only program that listens to the sites' network on their port."""

import os
import shutil
from pathlib import Path

from fedunlearn.errors import Refused

# The certificate and key are linked into nginx's own folder, so that no user's path has to be quoted for it.
CONFIGURATION = """\
daemon off;
pid nginx.pid;
error_log stderr crit;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;

    # Bodies are streamed both ways, so that no update or model is ever in a temporary file.
    proxy_http_version 1.1;
    proxy_request_buffering off;
    proxy_buffering off;
    proxy_max_temp_file_size 0;
    client_body_temp_path unused;
    proxy_temp_path unused;
    fastcgi_temp_path unused;
    scgi_temp_path unused;
    uwsgi_temp_path unused;

    client_header_timeout 10s;
    limit_conn_zone $binary_remote_addr zone=callers:1m;

    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.3;
        limit_conn callers 256;
        client_max_body_size 256k;

        location / {{ return 403; }}
        location /v1/fleet/ {{ proxy_pass http://127.0.0.1:{gate}; }}
        location = /v1/fleet/push-object {{
            client_max_body_size 6m;  # Flower sends arrays in chunks of 5 MiB
            proxy_pass http://127.0.0.1:{gate};
        }}
    }}
}}
"""


def find() -> str:
    if program := shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return program
    raise Refused("the server needs nginx, to keep sites away from Flower's Control API. `apt install nginx-light`.")


def command(folder: Path, listen: str, gate: int, certificate: Path, key: Path) -> list[str]:
    """Write a configuration into the empty `folder`, and return the command that runs it."""
    (folder / "server.crt").symlink_to(certificate)
    (folder / "server.key").symlink_to(key)
    (folder / "nginx.conf").write_text(CONFIGURATION.format(listen=listen, gate=gate))
    return [find(), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]
