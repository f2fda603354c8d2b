"""bitsandbytes' 4-bit layers. It is imported only once a model has one."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime.torch_private import parameters_of, without_subclass_dispatch
from ..code import is_stock
from ..fallbacks import Code, quiet
from ..guard import Reader

PACKAGE = "bitsandbytes."
MODULES = "bitsandbytes.nn.modules"
_LAYERS = ("Linear4bit", "LinearNF4", "LinearFP4")
KINDS = ("nf4", "fp4")
_SMALLEST_BLOCK = 64


def is_4bit_layer(module: Any) -> bool:
    return type(module).__module__ == MODULES and type(module).__name__ in _LAYERS


def is_4bit_weight(tensor: Any) -> bool:
    return type(tensor).__module__ == MODULES and type(tensor).__name__ == "Params4bit"


def state_of(weight: Any) -> Any:
    """A 4-bit weight's scales and shape. None for any other tensor, and until it has been quantised."""
    return weight.quant_state if is_4bit_weight(weight) else None


def codes_of(weight: Tensor) -> Tensor:
    """The packed codes as a plain tensor, whose methods do not pass through Python."""
    with without_subclass_dispatch():
        return weight.detach()


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where a layer keeps those tensors that are neither parameters nor buffers."""
    state = state_of(parameters_of(module).get("weight"))
    return [] if state is None else [vars(own) for own in (state, state.state2) if own is not None]


def _format_of(parameters: dict[str, Any]) -> tuple[Any, ...] | None:
    state = state_of(parameters.get("weight"))
    if state is None:
        return None
    scales = state.absmax if state.state2 is None else state.state2.absmax
    repacked = vars(state).get("packing_format_for_cpu", False)
    # Whoever keeps one of `tables_of` must notice that it has been replaced.
    tables = [id(vars(own)) for own in (state, state.state2) if own is not None]
    return state.quant_type, tuple(state.shape), state.blocksize, scales.dtype, repacked, tables


def check_layer(layer: nn.Module, multiple: int, reader: Reader) -> None:
    """Raise unless the weight is a matrix in the usual packing, in blocks that `multiple` divides."""
    if not is_stock(reader.attribute(reader.attribute(layer, "__class__"), "forward"), MODULES):
        raise quiet(Code.REPLACED, "the forward of bitsandbytes' layer has been replaced")
    form = reader.result(_format_of, parameters_of(layer))
    if form is None:
        raise quiet(Code.WEIGHT_FORMAT, "a 4-bit weight is sharded, or not quantised yet")
    kind, shape, block, scales, repacked, _ = form
    if repacked:
        raise quiet(Code.WEIGHT_FORMAT, "bitsandbytes has repacked a 4-bit weight for inference on a CPU")
    # Its kernels for different devices disagree on a block that spans two rows.
    if layer.in_features % block:
        raise quiet(Code.WEIGHT_FORMAT, f"a 4-bit weight's rows are no whole blocks of {block}")
    usual = shape == (layer.out_features, layer.in_features) and block % multiple == 0
    if kind not in KINDS or scales != torch.float32 or not usual:
        raise quiet(
            Code.WEIGHT_FORMAT, "a 4-bit weight has an unusual shape or format, which bitsandbytes computes"
        )


@functools.cache
def levels(kind: str, device: torch.device) -> Tensor:
    """The value of each code, read from bitsandbytes, whose kernels have other constants on each device."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    pairs = (torch.arange(_SMALLEST_BLOCK // 2, device=device) % 8 * 0x22 + 1).to(torch.uint8)
    one, shape = torch.ones(1, dtype=torch.float32, device=device), torch.Size((1, _SMALLEST_BLOCK))
    state = QuantState(one, shape, blocksize=_SMALLEST_BLOCK, quant_type=kind, dtype=torch.float32)
    return dequantize_4bit(pairs[:, None], state)[0, :16].clone()


def small_layer(kind: str, coded_scales: bool) -> nn.Module:
    """A 4-bit layer with random weights, for a probe."""
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(2 * _SMALLEST_BLOCK, 5, True, torch.float32, coded_scales, kind).to("cpu")
