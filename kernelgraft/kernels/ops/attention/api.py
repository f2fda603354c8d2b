"""Packed attention as a function."""

import torch
from torch import Tensor

from ...runtime.device import has_kernels, has_slow_dots, uses_kernels
from ...runtime.rows import check_shape
from .autograd import PackedAttentionFunction
from .layout import listed_tiles
from .reference import Options, reference

OP = "packed_attention"
MAX_HEAD_SIZE = 512


def has_attention_kernel(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Whether the kernels run such heads there, on tensor cores. The widest do not fit every device."""
    runs = has_kernels(device) and not has_slow_dots(device) and size <= MAX_HEAD_SIZE
    return runs and bool(listed_tiles(device, dtype, size))


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen_by: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attend from `q`, [tokens, heads, size], to `k` and `v`, [tokens, key heads, size or less for `v`].

    Key j is seen by the queries `seen_by[0, j] <= i < seen_by[1, j]`. With a `window`, the two must also be
    fewer than so many `positions` apart, which default to the tokens' indices. Both tensors are int32.
    A query that sees no key gives zeros. `sinks`, [heads], are logits that take weight and add no value.
    """
    if q.ndim != 3 or k.ndim != 3 or v.ndim != 3:
        raise ValueError(f"{OP}: expected q, k and v with three dimensions, but got {q.ndim, k.ndim, v.ndim}")
    (tokens, heads, size), key_heads, value_size = q.shape, k.shape[1], v.shape[2]
    check_shape(OP, "k", k, (tokens, key_heads, size))
    check_shape(OP, "v", v, (tokens, key_heads, value_size))
    check_shape(OP, "sinks", sinks, (heads,))
    if not 0 < key_heads <= heads or heads % key_heads:
        raise ValueError(f"{OP}: {heads} heads cannot share {key_heads} key heads")
    if not 0 < value_size <= size <= MAX_HEAD_SIZE:
        raise ValueError(
            f"{OP}: expected 0 < value size <= head size <= {MAX_HEAD_SIZE}, but got {value_size} and {size}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"{OP}: q, k and v must share a dtype, but got {q.dtype, k.dtype, v.dtype}")
    for name, indices, shape in (("seen_by", seen_by, (2, tokens)), ("positions", positions, (tokens,))):
        check_shape(OP, name, indices, shape)
        if indices is not None and (indices.dtype != torch.int32 or indices.device != q.device):
            raise TypeError(
                f"{OP}: {name} must be torch.int32 on {q.device}, but is {indices.dtype} on {indices.device}"
            )
    if not 0 <= dropout <= 1:
        raise ValueError(f"{OP}: dropout must be between 0 and 1, but is {dropout}")
    for name, value in (("softcap", softcap), ("window", window)):
        if value is not None and not value > 0:
            raise ValueError(f"{OP}: {name} must be positive or None, but is {value}")
    launches = uses_kernels(OP, q, k, v, sinks) and listed_tiles(q.device, q.dtype, size)
    run = PackedAttentionFunction.apply if launches else reference
    scale = size**-0.5 if scale is None else float(scale)
    if scale <= 0:
        # The kernels take a row's maximum before they scale it.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    seed = torch.randint(2**31, (2,), dtype=torch.int32, device=q.device) if dropout else None
    options = Options(scale, softcap and float(softcap), float(dropout), window)
    return run(q, k, v, sinks, seen_by, None if window is None else positions, seed, options)
