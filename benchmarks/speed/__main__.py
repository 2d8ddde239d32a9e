"""FedUnlearn beside its peers, in one run: python benchmarks/speed --data FOLDER [PART ...]

FOLDER holds mnist.npz and ag-news-7600.csv. `simulation` needs pfl, and `deployment` needs nginx. Use an idle machine.
"""

import argparse
import importlib
import logging
import tempfile
from pathlib import Path

PARTS = ("simulation", "lanes", "flower", "erasure", "large", "deployment", "scale", "commands")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default="data")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(PARTS):
        parser.error(f"no part {min(unknown)}")
    logging.getLogger("fedunlearn").propagate = False
    for part in arguments.parts or PARTS:
        module = importlib.import_module(part)
        print(f"\n## {module.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            module.measure(arguments.data.resolve() / "mnist.npz", Path(scratch))


main()
