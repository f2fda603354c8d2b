"""Triton kernels that make Transformers models train faster and in less memory.

The public surface is `__all__` here, in `kernelgraft.kernels` and in `kernelgraft.extend`.
"""

from typing import TYPE_CHECKING, Any

from . import installation

# Before any module that imports Triton.
installation.require_triton()

from .models.api import (
    apply_kernels,
    apply_kernels_to_llama,
    apply_kernels_to_mhc,
    apply_kernels_to_nemotron,
    apply_kernels_to_qwen3_next,
)
from .patching.apply import Patch
from .patching.logprobs import token_logprobs
from .patching.report import report
from .verify import verify

if TYPE_CHECKING:
    from .patching.arguments import KernelgraftArguments, TrainingArguments

__version__ = "0.1.0"

__all__ = [
    "KernelgraftArguments",
    "Patch",
    "TrainingArguments",
    "apply_kernels",
    "apply_kernels_to_llama",
    "apply_kernels_to_mhc",
    "apply_kernels_to_nemotron",
    "apply_kernels_to_qwen3_next",
    "report",
    "token_logprobs",
    "verify",
]


def __getattr__(name: str) -> Any:
    # These import Transformers, which users of `kernelgraft.kernels` alone should not pay for.
    if name in ("KernelgraftArguments", "TrainingArguments"):
        from .patching import arguments

        return getattr(arguments, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
