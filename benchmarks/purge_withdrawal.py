"""How soon after a request starts the served model is free of a forgotten client.

    python benchmarks/purge_withdrawal.py mnist.npz --held-out

The students have the paper's size. They are hardly trained, which makes no difference to this.
"""

import time
from statistics import median
from unittest import mock

from purge_setup import parser, trained

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.strategies import publishing

BRIEFLY = {"data.limit": 2000, "purge.teacher-epochs": 1, "purge.student-epochs": 1}


def milliseconds(path, client):
    """Until the withdrawal is committed, in a run that has just been opened and so has nothing cached."""
    run, moments, real = fedunlearn.Run(path), [], publishing.publish
    student = str(run.status().details["student_of"][client])

    def after_the_commit(*arguments):
        moments.append(time.perf_counter())
        assert student not in fedunlearn.Run(path).model().students  # as any other reader finds it
        return real(*arguments)

    request = run.submit(ForgetRequest(clients=[client]))
    with mock.patch.object(publishing, "publish", after_the_commit):
        started = time.perf_counter()
        run.wait(request.id)
    return 1000 * (moments[0] - started)


def main():
    options = parser(__doc__).parse_args()
    for students in (8, 32):
        with trained(options, BRIEFLY | {"purge.students": students}, test_rows=100) as run:
            times = [milliseconds(run.path, str(client)) for client in range(1, 32, 3)]
        print(f"{students} students: median {median(times):.0f} ms, most {max(times):.0f} ms", flush=True)


if __name__ == "__main__":
    main()
