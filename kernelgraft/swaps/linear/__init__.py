"""Linear layers, whose matmuls run without calling their modules."""
