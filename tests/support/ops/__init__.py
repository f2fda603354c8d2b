"""The table of ops that drives the shared checks. A new op is a new row.

Each row has the op in plain PyTorch, written apart from the package's own reference. On float64 inputs that
is the truth; on the tested dtype it shows how large an error is normal.
"""

from . import attention, experts, layers, linear, linear_attention, mhc, sink_attention
from .row import Draw

__all__ = ["MAIN_OPS", "OPS", "Draw"]

OPS = [
    *layers.OPS,
    *mhc.OPS,
    *experts.OPS,
    *linear_attention.OPS,
    *attention.OPS,
    *sink_attention.OPS,
    *linear.OPS,
]
MAIN_OPS = [op for op in OPS if op.main]
