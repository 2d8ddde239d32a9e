import os
import subprocess
import sys

import pytest

FORGET = """
import sys, fedunlearn
fedunlearn.Run(sys.argv[1]).forget("1", replay=0)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_number_of_rounds(train):
    def peak_megabytes(rounds):
        run = train(model__name="tests.models:wide", data__limit=100, rounds=rounds, local__lr=0.01)
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # so that what is freed is given back
        return int(subprocess.check_output([sys.executable, "-c", FORGET, run.path], env=environment)) / 1024

    # Sixty more rounds are 83 MB as stored and 220 MB as floats.
    assert peak_megabytes(80) < peak_megabytes(20) + 20
