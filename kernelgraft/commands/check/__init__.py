"""`kernelgraft check`: what would be patched in a model, and whether the kernels are right here."""
