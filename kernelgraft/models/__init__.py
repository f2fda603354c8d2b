"""One table per architecture, of what is swapped for what. Importing a file registers its tables."""

from .llama import apply_kernels_to_llama
from .mhc import apply_kernels_to_mhc
from .nemotron import apply_kernels_to_nemotron
from .qwen3_next import apply_kernels_to_qwen3_next

__all__ = [
    "apply_kernels_to_llama",
    "apply_kernels_to_mhc",
    "apply_kernels_to_nemotron",
    "apply_kernels_to_qwen3_next",
]
