"""A deployment folder: all that the server needs, its run included."""

from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from fedunlearn.deployment import bundle, keys
from fedunlearn.deployment.config import ServerConfig, SiteConfig, address
from fedunlearn.deployment.model_code import CODE
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.settings import loading
from fedunlearn.settings.loading import Experiment
from fedunlearn.storage.folder import is_run

CONFIG, EXPERIMENT, BUNDLES, RUN = "deployment.toml", "experiment.toml", "bundles", "run"


class Deployment:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        if not (self.path / CONFIG).is_file():
            raise Refused(f"{path} is not a deployment folder. `fedunlearn deploy init` makes one.")
        self.run = self.path / RUN

    def config(self) -> ServerConfig:
        """Read the configuration as it is now, since sites are added while the server runs."""
        return ServerConfig.read(self.path / CONFIG)

    def config_stamp(self) -> tuple[int, int]:
        stat = (self.path / CONFIG).stat()
        return stat.st_ino, stat.st_mtime_ns

    def experiment(self) -> Experiment:
        return Experiment(loading.load(self.path / EXPERIMENT, {}, None, self.path).settings, self.path / CODE)

    def takes_new_sites(self) -> bool:
        """Say whether the roster can still grow."""
        return not is_run(self.run) or self.experiment().settings.averages

    def enrol(self, public_keys: Mapping[str, Path | None], replace: bool = False) -> dict[str, Path]:
        """Bind each client id to a key, its own or else a new one, and return where its bundle is."""
        if not replace and not self.takes_new_sites():
            raise Refused(
                "this strategy's sites are fixed once it has begun. Make a new deployment that names them all."
            )
        with FileLock(self.path / "sites.lock", mode=0o600):
            config, runs = self.config(), sorted(self.experiment().settings.site_code)
            sites = dict(config.sites)
            private: dict[str, bytes | None] = {}
            for client, file in public_keys.items():
                _check_id(client, config, replace)
                private[client], public = (None, keys.read_public(file)) if file else keys.generate()
                if owner := next((name for name in sites if sites[name] == public and name != client), None):
                    raise Refused(f'{file} is already the key of "{owner}". Each site needs its own.')
                sites[client] = public
            config = config.checked("site ids", config.model_dump() | {"sites": sites})
            bundles = {client: self.path / BUNDLES / bundle.folder_name(client) for client in public_keys}
            server = address(config.hosts[0], config.port)
            for client, path in bundles.items():
                own = {"client-id": client, "server": server, "public-key": sites[client], "runs": runs}
                bundle.write(path, self.path, SiteConfig.model_validate(own), private[client])
            config.write(self.path / CONFIG)
        return bundles


def _check_id(client: str, config: ServerConfig, replace: bool) -> None:
    if replace and client not in config.sites:
        raise NotFound(f'there is no site "{client}" whose key could be replaced.{suggest(client, config.sites)}')
    if not replace and client in config.sites:
        raise Refused(f'"{client}" is already a site, bound to its key. To give it another key, add --replace.')
    if not client or client != client.strip() or not client.isprintable():
        raise Refused(f"a site's id must be printable text with no space at either end, not {client!r}.")
