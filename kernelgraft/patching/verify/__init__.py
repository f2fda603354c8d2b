"""Compare a patched model with the unpatched one."""

from .verdict import Difference, Verdict, verify

__all__ = ["Difference", "Verdict", "verify"]
