"""Train federated models and make them forget."""
