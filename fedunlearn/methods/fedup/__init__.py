"""FedUP: a reversible filter in front of the classifier, trained on private class centroids."""
