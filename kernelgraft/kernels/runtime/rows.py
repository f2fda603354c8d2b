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


def with_row_strides(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Each tensor and then its row stride, as `as_rows` gives them. The usual cases cost no further call."""
    arguments: list[Tensor | int | None] = []
    for tensor in tensors:
        if tensor is None:
            arguments += None, 0
        else:
            arguments += (tensor, tensor.shape[-1]) if tensor.is_contiguous() else as_rows(tensor)
    return arguments


def as_token_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """`as_rows`, where a row spans the last two dimensions: all the heads or streams of a token."""
    if tensor is not None and tensor.is_contiguous():
        return tensor, tensor.shape[-2] * tensor.shape[-1]
    return as_rows(None if tensor is None else tensor.flatten(-2))


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def empty_rows(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def check_shape(op: str, name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != expected:
        raise ValueError(f"{op}: expected {name} of shape {tuple(expected)}, but got {tuple(tensor.shape)}")


def check_document_starts(op: str, starts: Tensor | None, sequences: Tensor) -> None:
    check_shape(op, "document_starts", starts, sequences.shape[:2])
    if starts is not None and (starts.dtype != torch.bool or starts.device != sequences.device):
        raise TypeError(
            f"{op}: document_starts must be torch.bool on {sequences.device}, "
            f"but is {starts.dtype} on {starts.device}"
        )


def upcast(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype in which a reference computes: float32, or float64 if it has that."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
