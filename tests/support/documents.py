"""The reference for packed batches."""

from kernelgraft import apply_kernels
from kernelgraft.graft.classes import patched_class, set_class, swaps_of, upstream_class


def with_separate_documents(model):
    """Transformers' own code, but its linear attention runs each document alone, as in `verify`."""
    apply_kernels(model)
    for module in model.modules():
        baselines = tuple(filter(None, (swap.baseline() for swap in swaps_of(module))))
        set_class(module, patched_class(upstream_class(module), baselines))
    return model
