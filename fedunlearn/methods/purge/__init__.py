"""PURGE: exact forgetting, by confining each client-teacher to one student."""
