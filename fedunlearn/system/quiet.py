"""The environment in which Flower and Ray contact nobody that the user did not name."""

from pathlib import Path

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # only silences a notice at each start
}


def ray_environment(scratch: Path) -> dict[str, str]:
    """Make an environment whose home has a cluster file, as Ray otherwise probes cloud metadata addresses."""
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return SWITCHES | {"HOME": str(scratch)}
