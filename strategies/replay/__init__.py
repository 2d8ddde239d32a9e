"""Running a wrapped app's own strategy again, over the log and with its clients."""
