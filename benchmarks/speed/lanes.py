"""Clients side by side against one by one, in one process, on a GPU if there is one. Seconds a round."""

from dataclasses import replace
from unittest.mock import patch

import torch
from simulation import WORK, work_settings
from workloads import our_pace

from fedunlearn.clients.lanes.planning import LIMITS


def measure(mnist, scratch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, own in WORK.items():
        settings = work_settings(mnist, *own) | {"rounds": 5, "workers": 1, "device": device}
        together = our_pace(settings, scratch / "run")
        with patch.dict(LIMITS, {device: replace(LIMITS[device], values=0)}):
            alone = our_pace(settings, scratch / "run")
        print(f"{name}: side by side {together:.3f}, one by one {alone:.3f}: {alone / together:.2f} times", flush=True)
