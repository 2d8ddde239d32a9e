"""`fedup`: suppress a target with a filter, which is trained on private centroids."""
