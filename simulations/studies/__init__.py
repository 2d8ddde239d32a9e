"""Measuring erasures against retraining: audits of a run, and comparisons of methods."""
