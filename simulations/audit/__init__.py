"""Measuring a run's erasures against retraining."""
