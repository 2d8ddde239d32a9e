"""10,000 clients, 100 a round, 500 rounds, against a tenth of each."""

import shutil

from workloads import flags, mnist_settings, stored_pace, watched

SIZES = ((10_000, 100, 500), (1000, 100, 500 // 10), (1000, 10, 50))


def measure(mnist, scratch):
    for clients, cohort, rounds in SIZES:
        settings, out = mnist_settings(mnist, "mlp", clients, cohort, rounds), scratch / "run"
        seconds, memory = watched("train", "--out", out, *flags(settings | {"data.limit": 6 * clients}))
        halves = [max(half) / 1e6 for half in (memory[: len(memory) // 2], memory[len(memory) // 2 :])]
        print(
            f"{clients:,} clients, {cohort} a round, {rounds} rounds: {seconds:.1f} s, "
            f"{1000 * stored_pace(out) / cohort:.2f} ms for a client's round; peak memory in each half of the run "
            f"{halves[0]:.0f} and {halves[1]:.0f} MB; status {watched('status', out)[0]:.2f} s",
            flush=True,
        )
        shutil.rmtree(out)
