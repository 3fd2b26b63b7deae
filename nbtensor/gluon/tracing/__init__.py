"""Turning a block's forward into a graph, for `hybridize` and `export`."""
