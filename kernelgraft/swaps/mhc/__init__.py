"""Hyper-connections: the sites, and the layer that mixes their streams."""
