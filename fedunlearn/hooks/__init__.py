"""Telling others of each round and request: a callback, a signed webhook, and TensorBoard."""
