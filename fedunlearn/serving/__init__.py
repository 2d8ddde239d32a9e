"""The model that a run stands behind now: what `predict`, `export`, `status` and the service all mean."""
