"""Measures what a model does, and how far it lies from retraining."""
