"""Published methods to compare against, one file each. `base` is all that a new one needs."""
