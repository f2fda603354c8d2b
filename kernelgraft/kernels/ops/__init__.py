"""One file or folder per op: formula, PyTorch reference, Triton kernels, autograd, function, module."""
