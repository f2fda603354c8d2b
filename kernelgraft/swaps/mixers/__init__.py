"""Layers that mix tokens through a state. `mixer.py` has what their swaps share."""
