"""Layers that mix tokens through a state."""
