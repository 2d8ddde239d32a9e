"""The run folders that are kept beside this file."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def extract(archive, folder):
    subprocess.run(["tar", "--extract", "--no-same-owner", "--file", HERE / archive, "--directory", folder], check=True)
