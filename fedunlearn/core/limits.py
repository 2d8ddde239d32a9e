"""The largest counts that a run takes."""

MAX_CLIENTS = MAX_IDS = 1_000_000
MAX_ROWS = 10**9
MAX_MACHINE_LENGTH = 100
"""The length of the text that names a processor and a version of torch."""
MAX_REASON_LENGTH = 400
"""The length to which a client's error message is cut."""
