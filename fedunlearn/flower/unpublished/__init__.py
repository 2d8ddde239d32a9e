"""Every use of a name that Flower does not document. Only a deployment needs them."""
