"""The mathematics of each method, on tensors alone. `table` lists the methods."""
