"""A federation across machines: its keys and bundles, and the programs that a server and a site keep running."""
