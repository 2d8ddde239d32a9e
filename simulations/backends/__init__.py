"""The backends on which simulated clients run. Each is a set of workers that take batches of tasks."""
