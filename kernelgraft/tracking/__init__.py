"""Tensors that know which of their elements come from dropped padding. It knows no model and no kernel."""
