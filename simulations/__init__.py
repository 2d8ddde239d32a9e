"""Federations on one machine: engines, scenarios and ready experiments."""
