"""The HTTP API over a ledger, and its client."""
