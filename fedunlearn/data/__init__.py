"""Reading users' files, and turning them into each client's rows."""
