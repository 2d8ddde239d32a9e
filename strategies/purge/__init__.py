"""The server side of PURGE."""
