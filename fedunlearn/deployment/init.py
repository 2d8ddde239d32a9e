"""Makes a deployment folder, whole or not at all."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w

from fedunlearn.deployment import authority, model_code
from fedunlearn.deployment.config import ServerConfig, address
from fedunlearn.deployment.folder import CONFIG, EXPERIMENT, Deployment
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment
from fedunlearn.storage import disk


def create(
    path: Path,
    experiment: Experiment,
    config: ServerConfig,
    service_port: int,
    sites: Mapping[str, Path | None],
    include: Sequence[Path],
) -> dict[str, Path]:
    """Make the authority, the certificate, the settings and the bundles, and return where each bundle is."""
    path, settings = path.resolve(), experiment.settings
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Refused(f"{path} is not empty. Name a new or empty folder; `fedunlearn deploy add` adds a site.")
    if service_port == config.port:
        raise Refused(f"sites and the service cannot share port {config.port}.")
    if (config.min_sites or 0) > len(sites):
        raise Refused(f"--min-sites is {config.min_sites}, but only {len(sites)} sites are named.")
    check_deployable(settings)
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / "deployment"
        draft.mkdir(mode=0o700)
        model_code.gather(draft / model_code.CODE, experiment, include)
        authority.create(draft)
        authority.certify_server(draft, config.hosts)
        config.write(draft / CONFIG)
        _write_settings(draft / EXPERIMENT, settings, address(config.listen, service_port))
        bundles = Deployment(draft).enrol(sites)
        path.mkdir(parents=True, exist_ok=True)  # it may be a mounted volume, which cannot be replaced
        path.chmod(0o700)
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == CONFIG):
            shutil.move(entry, path)
    return {client: path / bundle.relative_to(draft) for client, bundle in bundles.items()}


def check_deployable(settings: Settings) -> None:
    if settings.scenario.name != "none":
        raise Refused("a scenario changes simulated clients' rows, not real sites'. Set scenario.name = \"none\".")
    if settings.transfer_share:
        raise Refused(
            f"the server has no rows to set aside, so a deployed run needs a file in {settings.transfer_file[0]}."
        )


def _write_settings(path: Path, settings: Settings, serve: str) -> None:
    values = settings.model_dump(mode="json", exclude_defaults=True) | {"rounds": settings.rounds, "serve": serve}
    if not settings.serve_certificate:
        values |= {"serve-certificate": authority.CERTIFICATE, "serve-key": authority.KEY}
    disk.write(path, tomli_w.dumps(values).encode())
