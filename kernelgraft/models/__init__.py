"""One table per architecture, of what is swapped for what. Importing a file registers its tables."""

from . import llama, mhc, nemotron, qwen3_next

__all__ = ["llama", "mhc", "nemotron", "qwen3_next"]
