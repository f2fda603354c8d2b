"""`kernelgraft run`: turn the kernels on in every Python process of a command."""
