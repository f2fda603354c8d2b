"""Storing float32 values in 8 bits, rounded to the nearest even.

Where the device has no instruction for a format, the kernel builds the bits and stores bytes. Triton's own
conversions are missing there, or round twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .device import Device
from .jit import store

# The mantissa's bits, the exponent's bias, and the code of NaN.
FORMATS = {
    torch.float8_e4m3fn: (3, 7, 0x7F),
    torch.float8_e5m2: (2, 15, 0x7F),
    torch.float8_e4m3fnuz: (3, 8, 0x80),
    torch.float8_e5m2fnuz: (2, 16, 0x80),
}


def as_target(out: Tensor, device: Device, as_bytes: bool = False) -> tuple[Tensor, dict[str, int]]:
    """What a kernel is given in place of `out`, and the compile-time arguments of `store_any`."""
    if out.dtype not in FORMATS or (out.dtype in device.native_fp8 and not as_bytes):
        return out, {"MANTISSA": 0, "BIAS": 0, "NAN": 0}
    mantissa, bias, nan = FORMATS[out.dtype]
    # Signed, because Ascend has no unsigned types.
    return out.view(torch.int8), {"MANTISSA": mantissa, "BIAS": bias, "NAN": nan}


@triton.jit
def _encoded(value: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, NAN: tl.constexpr) -> tl.tensor:
    size = tl.abs(value)
    bits = size.to(tl.int32, bitcast=True)
    dropped: tl.constexpr = 23 - MANTISSA
    nearest = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Beside this power of two, float32 has the steps of the format's subnormals, so the sum rounds to them.
    power: tl.constexpr = 24 - BIAS - MANTISSA
    steps = (size + (1 << power)).to(tl.int32, bitcast=True) - ((127 + power) << 23)
    code = tl.where(bits < ((128 - BIAS) << 23), steps, nearest - ((127 - BIAS) << MANTISSA))
    negative = value.to(tl.int32, bitcast=True) < 0
    if NAN == 0x80:
        # These formats spend the code of −0 on NaN.
        negative &= code != 0
    return tl.where(value != value, NAN, tl.where(negative, code + 0x80, code)).to(tl.int8)


@triton.jit
def store_any(
    pointers: tl.tensor, value: tl.tensor, mask: tl.tensor,
    MANTISSA: tl.constexpr, BIAS: tl.constexpr, NAN: tl.constexpr,
) -> None:  # fmt: skip
    """`store`, also to what `as_target` made of an fp8 tensor. `value` must be within that format's range."""
    if MANTISSA == 0:
        store(pointers, value, mask)
    else:
        tl.store(pointers, _encoded(value, MANTISSA, BIAS, NAN), mask=mask)
