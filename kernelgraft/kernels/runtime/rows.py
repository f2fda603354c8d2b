"""Kernels see a tensor as rows: a count, a stride between rows, and adjacent elements within a row."""

import math

import torch
from torch import Tensor


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def as_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """`tensor` and its row stride. It is copied only if one stride cannot describe it."""
    if tensor is None:
        return None, 0
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    if rows.stride(1) != 1:
        return rows.contiguous(), width
    return rows, rows.stride(0)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def empty_rows(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def check_shape(op: str, name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != expected:
        raise ValueError(f"{op}: expected {name} of shape {tuple(expected)}, but got {tuple(tensor.shape)}")


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype in which a reference computes: float32, or float64 if it has that."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
