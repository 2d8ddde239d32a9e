import pytest

from tests.visits import Clinics


@pytest.fixture
def clinics(tmp_path):
    """Makes a project of five hospitals. Keywords are as `Clinics` takes them."""
    return lambda name="project", **more: Clinics(tmp_path / name, **more)
