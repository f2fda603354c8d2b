"""Start a kernel that has run before without Triton's dispatch, which costs more than the launch itself.

A binary is remembered under a key that tells apart at least what Triton specialises on for NVIDIA: each
tensor's dtype and alignment, each integer's size, divisibility and whether it is one, and named arguments.
"""

from typing import Any

from torch import Tensor

from .device import current_stream

# Each binary, and the values of the parameters that follow the positional arguments.
_binaries: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}


def describe_arguments(arguments: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """What the binary may depend on, and the arguments with addresses in place of tensors."""
    # Every launch passes through here, so the commonest kinds come first and build no tuples.
    kinds: list[Any] = []
    values = list(arguments)
    for position, value in enumerate(arguments):
        if value is None:
            kinds.append(None)
        elif type(value) is int:
            small = -2147483648 <= value <= 2147483647
            kinds.append("one" if value == 1 else not value & 15 if small else (not value & 15, "wide"))
        elif isinstance(value, Tensor):
            values[position] = address = value.data_ptr()
            kinds.append((value.dtype, "unaligned") if address & 15 else value.dtype)
        else:
            kinds.append(type(value))
    return kinds, values


def run(
    kernel: Any, programs: int, warps: int, index: int, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Launch on the GPU numbered `index`, which is current. Compile-time arguments must be named."""
    kinds, values = describe_arguments(arguments)
    key = (kernel.fn, index, warps, *kinds, *named, *named.values())
    known = _binaries.get(key)
    if known is None:
        binary = kernel.run(*arguments, grid=(programs,), warmup=False, num_warps=warps, **named)
        if any(parameter.is_constexpr for parameter in kernel.params[: len(arguments)]):
            raise TypeError(f"{kernel.__name__} was given a compile-time argument by position")
        _binaries[key] = binary, tuple(named[name] for name in kernel.arg_names[len(arguments) :])
    else:
        binary, rest = known
        target = current_stream(index), binary.function, binary.packed_metadata
        binary.run(programs, 1, 1, *target, None, None, None, *values, *rest)
