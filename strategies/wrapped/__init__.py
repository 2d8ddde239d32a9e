"""Forgetting for an existing Flower app, which keeps its own Strategy and ClientApp."""
