"""Transformers' conventions that hold for every model."""

import functools

# Its hooks record hidden states and attention weights, and only when a keyword asks for them.
HOOKS = "transformers.utils."

_GENERAL = {"use_cache", "cache_position", "position_ids", "return_dict", "ignore_index", "shift_labels"}


@functools.cache
def is_usual_keyword(name: str) -> bool:
    """Whether Transformers hands this keyword down through any model, or we do. Our swaps know those."""
    from transformers.utils import TransformersKwargs

    return name in TransformersKwargs.__annotations__ or name in _GENERAL or name.startswith("_kernelgraft")
