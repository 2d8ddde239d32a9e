"""From users' files to each client's rows."""
