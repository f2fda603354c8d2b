"""`kernelgraft bench`: time a model's training, patched and unpatched."""
