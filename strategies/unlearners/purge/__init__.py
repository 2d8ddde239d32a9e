"""`purge`, and `retrain` on a purge run."""
