"""Typed messages on Flower's grids. Only `unpublished` uses names that Flower does not document."""
