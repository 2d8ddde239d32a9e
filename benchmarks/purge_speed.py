"""What a teacher's request costs the server, against retraining every student; and how soon the model is clean.

    python benchmarks/purge_speed.py mnist.npz [--students 8 16 32]

Each request is for rows of a client, since with one teacher a student, a whole client leaves nothing to retrain.
The time is the CPU time of the server's thread for the whole request: withdrawing, training, publishing, scrubbing
and signing. Simulated teachers work on another thread. Every student is retrained by `--method retrain`, once,
halfway through the others, so that both meet the same load on the machine.
"""

import threading
import time
from statistics import mean, median

from purge_setup import parser, trained

import fedunlearn
from fedunlearn.data.sources import open_source
from fedunlearn.ledger.ask import Ask
from fedunlearn.purge.plan import speedup
from fedunlearn.purge.served import STUDENT

TEACHERS = 32


def server_seconds(run, source, client, method):
    rows = source.holding(str(client), run.folder.brief.data).train.ids[:100].tolist()
    request = run.submit(Ask(clients=[client], samples=rows, method=method))
    started = time.thread_time()
    receipt = run.wait(request.id)
    assert receipt.state == "done" and receipt.model_after != receipt.model_before, receipt
    return time.thread_time() - started


def milliseconds_until_clean(run, client):
    """From before the request is submitted until another connection to the ledger sees the student gone."""
    student, seen = run.status().details["student_of"][client], []

    def watch():
        while run.folder.store.get(STUDENT, student):
            time.sleep(0.002)
        seen.append(time.perf_counter())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    started = time.perf_counter()
    run.forget(client=client)
    watcher.join()
    return 1000 * (seen[0] - started)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--students", type=int, nargs="+", default=[8, 16, 32])
    arguments.add_argument("--requests", type=int, default=8, help="a multiple of the teachers in a group")
    options = arguments.parse_args()
    few_epochs = {"purge.teacher-epochs": 1, "purge.teacher-slices": 1, "purge.student-epochs": 6}
    print(
        "students  one request  every student  speed-up  formula  clean in ms, median and most: running / just opened"
    )
    for students in options.students:
        with trained(options, few_epochs | {"purge.students": students}) as run:
            source, chunks = open_source(run.folder.settings), TEACHERS // students
            seconds = []
            for client in range(options.requests):
                if client == options.requests // 2:
                    every = server_seconds(run, source, TEACHERS - 1, "retrain")
                seconds.append(server_seconds(run, source, client, "purge"))
            last_slots = [str(client) for client in range(chunks - 1, TEACHERS, chunks)]
            running = [milliseconds_until_clean(run, client) for client in last_slots[0:8:2]]
            opened = [milliseconds_until_clean(fedunlearn.Run(run.path), client) for client in last_slots[1:8:2]]
            print(
                f"{students:8} {mean(seconds):10.2f} s {every:12.1f} s {every / mean(seconds):9.1f} "
                f"{speedup(students, chunks, run.folder.settings.purge.slices):8.1f}  "
                + " / ".join(f"{median(times):.0f}, {max(times):.0f}" for times in (running, opened)),
                flush=True,
            )


if __name__ == "__main__":
    main()
