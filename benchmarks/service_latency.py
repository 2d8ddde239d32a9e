"""How fast does the service answer 20 callers while the same process trains?

Each caller polls the status ten times a second, and now and then asks for a client to be forgotten.
"""

import argparse
import asyncio
import itertools
import os
import sys
import tempfile
import time

import httpx
import numpy as np

from fedunlearn.system.processes import child, free_port, wait_for_port

CALLERS, CALLS = 20, 150
TOKEN = "benchmark"


async def caller(url, number, clients, times):
    async with httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as http:
        await http.get("/healthz", timeout=60)
        await asyncio.sleep(1 + number / CALLERS / 10)
        for call in range(CALLS):
            asking, started = (call + 7 * number) % 30 == 0, time.perf_counter()
            response = await (
                http.post("/v1/requests", json={"clients": [next(clients)]}) if asking else http.get("/v1/status")
            )
            response.raise_for_status()
            times["request" if asking else "status"].append(time.perf_counter() - started)
            await asyncio.sleep(max(0, started + 0.1 - time.perf_counter()))
        return (await http.get("/v1/status")).json()


async def load(url):
    times, clients = {"status": [], "request": []}, map(str, itertools.count())
    *_, status = await asyncio.gather(*(caller(url, number, clients, times) for number in range(CALLERS)))
    print(f"{status['rounds']} rounds and {sum(r['state'] == 'done' for r in status['requests'])} erasures meanwhile")
    for kind, values in times.items():
        median, worst = 1000 * np.percentile(values, [50, 99])
        print(f"{kind}: {len(values)} calls, median {median:.0f} ms, 99th percentile {worst:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    port = free_port()
    settings = ["rounds=100000", "data.clients=200", "data.partition=iid", "fraction=0.1", f"serve=127.0.0.1:{port}"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", "fedunlearn", "train", "--out", scratch]
        command += [f"--set={setting}" for setting in settings + parser.parse_args().set]
        with child(command, os.environ | {"FEDUNLEARN_TOKEN": TOKEN}, log) as server:
            wait_for_port(port, server)
            asyncio.run(load(f"http://127.0.0.1:{port}"))


if __name__ == "__main__":
    main()
