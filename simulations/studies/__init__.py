"""Comparing methods side by side."""
