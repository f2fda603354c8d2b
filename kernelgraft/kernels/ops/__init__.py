"""One file or folder per op: formula, PyTorch reference, Triton kernels, autograd, function, module.

A folder's `__init__.py` states the formula, and it has those of these files that it needs:

api.py         the checks, the function and the module
reference.py   the formula in plain PyTorch, and its options
autograd.py    what is allocated and what is saved
passes.py      a pass of several stages, or a loop over chunks
layout.py      how the work is cut into tiles
kernels.py     the kernels and their launchers; a large op has one file for each stage

Pickles name the file that defines a module's class, so those classes do not move.

Every autograd function turns `ctx.materialize_grads` off, so that the gradient of an unused output arrives as
None and is passed on as None. Given zeros, an optimizer would decay a parameter that the loss never used.
The attribute is assigned because `torch.compile` cannot trace `ctx.set_materialize_grads`.
"""
