"""The client side of PURGE."""
