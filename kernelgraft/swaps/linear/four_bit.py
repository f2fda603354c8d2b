"""Read one of bitsandbytes' 4-bit layers as a weight of ours."""

import itertools
from typing import Any

import torch
from torch import nn

from ...graft import probe
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Reader
from ...graft.libraries import bitsandbytes
from ...kernels.ops.linear.four_bit import WORD, CodedScales, FourBit

# By bitsandbytes' forward.
_probed: dict[Any, Unsupported | None] = {}


def weight_of(parameter: Any) -> FourBit:
    state, codes, coded = parameter.quant_state, bitsandbytes.codes_of(parameter), None
    if (inner := state.state2) is not None:
        coded = CodedScales(inner.code, inner.absmax, state.offset, inner.blocksize)
    levels = bitsandbytes.levels(state.quant_type, codes.device)
    return FourBit(codes, torch.Size(state.shape), levels, state.absmax, state.blocksize, coded, state.dtype)


def compute_dtype_of(layer: nn.Module, reader: Reader) -> torch.dtype | None:
    """Raises `Unsupported` unless `weight_of` can read the layer's weight."""
    bitsandbytes.check_layer(layer, WORD, reader)
    forward = type(layer).forward
    if forward not in _probed:
        _probed[forward] = probe.run_probe(_compare_with_bitsandbytes)
    if fallback := _probed[forward]:
        raise quiet(Code.FORMULA, f"bitsandbytes' layer was probed, and {fallback.reason}")
    return reader.own(layer, "compute_dtype")


# This may run inside a checkpointed layer, which must see no saved tensor.
@torch.no_grad()
def _compare_with_bitsandbytes() -> None:
    for kind, coded_scales in itertools.product(bitsandbytes.KINDS, (False, True)):
        layer: Any = bitsandbytes.small_layer(kind, coded_scales)
        x = probe.noise(4, layer.in_features)
        ours = torch.addmm(layer.bias, x, weight_of(layer.weight).reference().t())
        if not torch.allclose(ours, layer.forward(x), probe.TOLERANCE, probe.TOLERANCE):
            raise Unsupported(Code.FORMULA, "it computes another formula than the fused one")
