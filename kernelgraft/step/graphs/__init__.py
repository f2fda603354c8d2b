"""Capturing layers as CUDA graphs, and replaying them."""
