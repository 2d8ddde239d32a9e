"""What a model can be trained to do. Each task owns its targets, loss, metrics and divergence."""
