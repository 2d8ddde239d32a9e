"""What a teacher's request costs the server, against retraining every student.

    python benchmarks/purge_speed.py mnist.npz [--students 8 16 32]

Each request is for rows of a client, since with one teacher a student, a whole client leaves nothing to retrain.
The time is the CPU time of the server's thread for the whole request: withdrawing, training, publishing, scrubbing
and signing. Simulated teachers work on another thread. Every student is retrained by `--method retrain`, once,
halfway through the others, so that both meet the same load on the machine.
"""

import time
from statistics import mean

from purge_setup import parser, trained

from fedunlearn.data.sources import open_source
from fedunlearn.methods.purge.plan import speedup
from fedunlearn.storage.forget_request import ForgetRequest

TEACHERS = 32


def server_seconds(run, source, client, method):
    rows = source.client_data(str(client), run.folder.config.data).train.ids[:100].tolist()
    request = run.submit(ForgetRequest(clients=[client], samples=rows, method=method))
    started = time.thread_time()
    receipt = run.wait(request.id)
    assert receipt.state == "done" and receipt.model_after != receipt.model_before, receipt
    return time.thread_time() - started


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--students", type=int, nargs="+", default=[8, 16, 32])
    arguments.add_argument("--requests", type=int, default=8, help="a multiple of the teachers in a group")
    options = arguments.parse_args()
    few_epochs = {"purge.teacher-epochs": 1, "purge.teacher-slices": 1, "purge.student-epochs": 6}
    print("students  one request  every student  speed-up  formula")
    for students in options.students:
        with trained(options, few_epochs | {"purge.students": students}, test_rows=100) as run:
            source, chunks = open_source(run.folder.settings), TEACHERS // students
            seconds = []
            for client in range(options.requests):
                if client == options.requests // 2:
                    every = server_seconds(run, source, TEACHERS - 1, "retrain")
                seconds.append(server_seconds(run, source, client, "purge"))
            one, formula = mean(seconds), speedup(students, chunks, run.folder.settings.purge.slices)
            print(f"{students:8} {one:10.2f} s {every:12.1f} s {every / one:9.1f} {formula:8.1f}", flush=True)


if __name__ == "__main__":
    main()
