"""Built-in models, users' models, and the flat form in which weights travel and are logged."""
