"""Kill a serving process at random moments of its erasures, and check that nothing is lost, repeated or left."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.system.processes import child, free_port, wait_for_port

TOKEN = "benchmark"


def check(run, accepted, files_at_acceptance):
    requests = run.status().requests
    assert [request.id for request in requests] == accepted, "a request was lost or repeated"
    assert (verdict := run.verify()).ok, verdict.problems
    done = [request for request in requests if request.finished]
    assert all(request.state == "done" for request in done)
    assert [r.model_before for r in done[1:]] == [r.model_after for r in done[:-1]], "a request was applied twice"
    on_disk = {path.name for path in run.folder.store.folder.iterdir()}
    assert all(on_disk.isdisjoint(files_at_acceptance[request.id]) for request in done), "old state was left"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, draw = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        run = fedunlearn.train(
            out=scratch, settings={"data.clients": kills + 10, "data.partition": "iid", "rounds": 10}
        )
        span = 1.3 * run.forget(kills, replay=0).seconds  # kills fall anywhere in an erasure, or just after it
        accepted, files, found = [request.id for request in run.status().requests], {}, Counter()
        files[accepted[0]] = set()
        for number in range(kills):
            port = free_port()
            command = [sys.executable, "-m", "fedunlearn", "serve", scratch, "--port", str(port)]
            with child(command, os.environ | {"FEDUNLEARN_TOKEN": TOKEN}, log) as server:
                wait_for_port(port, server)
                client = fedunlearn.Client(f"http://127.0.0.1:{port}", TOKEN)
                client.wait(accepted[-1])  # whatever the last kill interrupted
                old = {artefact.file for artefact in run.folder.store.all() if artefact.key != "0"}
                accepted.append(client.submit(ForgetRequest(clients=[str(number)], replay=0)).id)
                files[accepted[-1]] = old
                time.sleep(draw.uniform(0, span))
                server.send_signal(signal.SIGKILL)
                server.wait()
            last = run.status().requests[-1]
            found["published" if last.state == "running" and last.model_after else last.state] += 1
            check(run, accepted, files)
        run.wait(accepted[-1])
        check(run, accepted, files)
    print(f"{kills} kills, no fault. The kills left the request: {dict(found)}")


if __name__ == "__main__":
    main()
