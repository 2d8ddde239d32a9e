import sys

import pytest

from fedunlearn import Refused
from fedunlearn.deployment import proxy
from tests.deployment import digits
from tests.deployment.cluster import running


@pytest.fixture
def nginx():
    try:
        proxy.find()
    except Refused:
        pytest.skip("nginx is not installed; .ci/system-packages installs it")


@pytest.fixture
def cluster(tmp_path, nginx):
    if sys.platform != "linux":
        pytest.skip("these tests follow processes through /proc")
    with running(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def deal(tmp_path):
    return lambda *sites, backdoor=None: digits.deal(tmp_path / "data", sites, backdoor)
