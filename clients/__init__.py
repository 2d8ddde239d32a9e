"""The Flower client side: the ClientApp and the work that it does on its own rows."""
