"""Run SDPA on a few heads at a time, since its backward pass takes a workspace of four times its queries."""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ...graft.proxy import shadowed

GROUPS = 4
# In tokens of a row. On shorter ones, a group would not fill the GPU.
LEAST_LENGTH = 8192


class _ThreadState(threading.local):
    splits = False


_thread = _ThreadState()


def in_head_groups() -> AbstractContextManager[None]:
    return shadowed(_thread, "splits", True)


def count_groups(length: int, key_heads: int) -> int:
    is_split = not torch.compiler.is_compiling() and _thread.splits and length >= LEAST_LENGTH
    return math.gcd(GROUPS, key_heads) if is_split else 1


def by_groups(attend: Callable[..., Tensor], count: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend(q, k, v)`, from [rows, heads, tokens, size] to [rows, tokens, heads, size]."""
    if count == 1:
        return attend(q, k, v)
    # Split in this layout, so that their gradients are joined in it.
    groups = zip(*(x.transpose(1, 2).chunk(count, 2) for x in (q, k, v)), strict=True)
    return torch.cat([attend(*(x.transpose(1, 2) for x in group)) for group in groups], 2)
