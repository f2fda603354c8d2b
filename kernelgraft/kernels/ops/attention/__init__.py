"""Attention over a packed batch, in which each key is seen by one interval of queries."""
