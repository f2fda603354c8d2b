"""Check on the user's own model and batch that the kernels leave the loss and gradients unchanged.

api.py       the call, and the order of its checks
ops.py       each op alone, against its `reference` in higher precision, on the path that training takes
replay.py    the CUDA graphs, against the same kernels launched one by one
whole.py     the whole model, against Transformers' own code
step.py      one repeatable training step; `choices.py` and `rounding.py` fix its top-k choices and add noise
verdict.py   what is measured, and what the user reads
"""

from .api import verify
from .verdict import Difference, Verdict

__all__ = ["Difference", "Verdict", "verify"]
