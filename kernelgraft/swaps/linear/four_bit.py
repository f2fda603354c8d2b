"""Read one of bitsandbytes' 4-bit layers as a weight of ours."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ...graft import probe
from ...graft.guard import Reader
from ...graft.libraries import bitsandbytes
from ...kernels.ops.linear.four_bit import WORD, CodedScales, FourBit


def weight_of(parameter: Any) -> FourBit:
    return four_bit(bitsandbytes.codes_of(parameter), parameter.quant_state)


def four_bit(codes: Tensor, state: Any) -> FourBit:
    coded = None
    if (inner := state.state2) is not None:
        coded = CodedScales(inner.code, inner.absmax, state.offset, inner.blocksize)
    levels = bitsandbytes.levels(state.quant_type, codes.device)
    return FourBit(codes, torch.Size(state.shape), levels, state.absmax, state.blocksize, coded, state.dtype)


def compute_dtype_of(layer: nn.Module, reader: Reader) -> torch.dtype | None:
    """Raises `Unsupported` unless `weight_of` can read the layer's weight."""
    bitsandbytes.check_layer(layer, WORD, reader)
    probe.check_once(type(layer).forward, "bitsandbytes' layer", _both_results)
    return reader.own(layer, "compute_dtype")


def _both_results() -> tuple[list[Tensor], list[Tensor]]:
    theirs, ours = [], []
    for kind, coded_scales in itertools.product(bitsandbytes.KINDS, (False, True)):
        layer: Any = bitsandbytes.small_layer(kind, coded_scales)
        x = probe.noise(4, layer.in_features)
        ours.append(torch.addmm(layer.bias, x, weight_of(layer.weight).reference().t()))
        theirs.append(layer.forward(x))
    return theirs, ours
