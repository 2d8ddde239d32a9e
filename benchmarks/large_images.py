"""Training on a folder of images far larger than memory: `python benchmarks/large_images.py FOLDER [--cap MB]`.

It fills FOLDER with ten times the cap of made-up images, and trains in a process that the kernel holds to the cap.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

MODEL = """
from torch import nn

def build(classes):
    return nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
                         nn.Linear(8, classes))
"""
SIDE, COLOURS = 512, ("red", "green", "blue")


def fill(folder: Path, size: int, clients: int) -> int:
    """Write noisy images of three tints, each different, until they take `size` bytes, and count them."""
    rng, count = np.random.default_rng(0), size // (3 * SIDE**2) + 1
    noise = rng.integers(0, 128, (2 * SIDE, 2 * SIDE, 3), np.uint8)
    for number in range(count):
        (top, left), tint = divmod(number, SIDE), number % 3
        pixels = noise[top : top + SIDE, left : left + SIDE].copy()
        pixels[..., tint] += 100
        path = folder / f"site-{number // 3 % clients}" / COLOURS[tint] / f"{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cap", type=int, default=1000, help="the memory that training may take, in MB")
    parser.add_argument("--clients", type=int, default=4)
    given = parser.parse_args()
    cap = given.cap * 10**6
    with tempfile.TemporaryDirectory(dir=given.folder) as home:
        count = fill(Path(home, "data"), 10 * cap, given.clients)
        size = sum(path.stat().st_size for path in Path(home).rglob("*.bmp"))
        Path(home, "model.py").write_text(MODEL)
        settings = ("data.source=data", "model.name=model:build", "rounds=1", "local.epochs=1", "workers=1")
        flags = [flag for setting in settings for flag in ("--set", setting)]
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "fedunlearn", "train", "--out", "run", *flags],
            cwd=home,
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{count:,} images, {size / 1e6:,.0f} MB on disk; cap {given.cap:,} MB; peak resident {peak / 1e6:,.0f} MB")
    print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
