"""Settings: defined once in `definition`, and read from files, `--set` and Flower in `loading`."""
