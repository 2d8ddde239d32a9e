"""Ways to answer a request, one file each. `table` lists them."""
