"""bitsandbytes' 4-bit layers and parameters. It is imported only once a model has one."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime.torch_private import children_of, parameters_of, without_subclass_dispatch
from ..code import has_stock_forward
from ..fallbacks import Code, quiet
from ..guard import Reader

PACKAGE = "bitsandbytes."
MODULES, PARAMETRIZE = "bitsandbytes.nn.modules", "bitsandbytes.nn.parametrize"
_LAYERS = ("Linear4bit", "LinearNF4", "LinearFP4")
KINDS = ("nf4", "fp4")
_SMALLEST_BLOCK = 64
# What `load_in_4bit` gives a scale each, and with double quantisation the scales that share one.
BLOCK, _CODED_BLOCK = 64, 256
# Its kernels count elements in 32 bits, so they are given no more than this at once.
MOST_ELEMENTS = 2**27
# The attribute under which PyTorch keeps a module's parametrizations.
PARAMETRIZED = "parametrizations"


def is_4bit_layer(module: Any) -> bool:
    return type(module).__module__ == MODULES and type(module).__name__ in _LAYERS


class Holds4bit:
    """The base of a tensor of ours that keeps bitsandbytes' codes and their state."""

    codes: Tensor
    quant_state: Any


def is_4bit_weight(tensor: Any) -> bool:
    cls = type(tensor)
    return (cls.__module__ == MODULES and cls.__name__ == "Params4bit") or issubclass(cls, Holds4bit)


def state_of(weight: Any) -> Any:
    """A 4-bit weight's scales and shape. None for any other tensor, and until it has been quantised."""
    return weight.quant_state if is_4bit_weight(weight) else None


def codes_of(weight: Tensor) -> Tensor:
    """The packed codes as a plain tensor, whose methods do not pass through Python."""
    with without_subclass_dispatch():
        return weight.detach()


def parametrized(module: nn.Module) -> dict[str, Any]:
    """By name, the parametrizations that `replace_parameter_4bit` made, if nobody has added to them."""
    holder = children_of(module).get(PARAMETRIZED)
    lists = {} if holder is None else children_of(holder)
    return {name: own for name, own in lists.items() if [type(x).__module__ for x in own] == [PARAMETRIZE]}


def only_dequantises(module: nn.Module) -> bool:
    """Whether the module's parametrizations are all `replace_parameter_4bit`'s."""
    return len(parametrized(module)) == len(children_of(module).get(PARAMETRIZED, ()))


def packed(module: Any, name: str) -> tuple[Tensor, Any] | None:
    """The codes and the state of a parameter that reading `name` would dequantise, or give as `Holds4bit`."""
    if isinstance(own := parameters_of(module).get(name), Holds4bit):
        return own.codes, own.quant_state
    own = parametrized(module).get(name)
    return None if own is None else (own.original, own[0].quant_state)


def shapes_in(root: nn.Module) -> dict[str, torch.Size]:
    """The shape of each parameter by its name. That of a 4-bit one is its shape when dequantised."""
    lists = [own for module in root.modules() for own in parametrized(module).values()]
    states = {own.original: own[0].quant_state for own in lists}
    return {
        name: torch.Size((states.get(p) or state_of(p) or p).shape) for name, p in root.named_parameters()
    }


def holders_of(state: Any) -> list[Any]:
    """The objects whose attributes are a state's tensors. Repacking it for a CPU deletes `state2`."""
    return [state] if vars(state).get("state2") is None else [state, state.state2]


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps those tensors that are neither its own parameters nor its buffers."""
    weights, lists = parameters_of(module).values(), parametrized(module).values()
    states = [*filter(None, map(state_of, weights)), *(own[0].quant_state for own in lists)]
    holders = [x for x in weights if isinstance(x, Holds4bit)] + [
        x for own in states for x in holders_of(own)
    ]
    return [*map(vars, holders), *map(parameters_of, lists)]


def _format_of(parameters: dict[str, Any]) -> tuple[Any, ...] | None:
    state = state_of(parameters.get("weight"))
    if state is None:
        return None
    scales = holders_of(state)[-1].absmax
    repacked = vars(state).get("packing_format_for_cpu", False)
    # Whoever keeps one of `tables_of` must notice that it has been replaced.
    tables = [id(vars(own)) for own in holders_of(state)]
    return state.quant_type, tuple(state.shape), state.blocksize, scales.dtype, repacked, tables


def check_layer(layer: nn.Module, multiple: int, reader: Reader) -> None:
    """Raise unless the weight is a matrix in the usual packing, in blocks that `multiple` divides."""
    if not has_stock_forward(reader.attribute(layer, "__class__"), reader):
        raise quiet(Code.REPLACED, "the forward of bitsandbytes' layer has been replaced")
    form = reader.result(_format_of, parameters_of(layer))
    if form is None and vars(layer).get("quant_state") is not None:
        raise quiet(Code.SHARDED, "a 4-bit weight is sharded")
    if form is None:
        raise quiet(Code.WEIGHT_FORMAT, "a 4-bit weight is not quantised yet")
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


def quantise(values: Tensor, kind: str, coded_scales: bool) -> tuple[Tensor, Any]:
    """The codes and the state that `quantize_4bit` gives, for a tensor of any size."""
    from bitsandbytes.functional import quantize_4bit, quantize_blockwise

    pieces = values.reshape(-1, BLOCK).split(MOST_ELEMENTS // BLOCK)
    codes, states = zip(*(quantize_4bit(x, blocksize=BLOCK, quant_type=kind) for x in pieces), strict=True)
    state = states[0]
    state.shape, state.absmax = values.shape, torch.cat([each.absmax for each in states])
    if coded_scales:
        state.nested, state.offset = True, state.absmax.mean()
        state.absmax, state.state2 = quantize_blockwise(state.absmax - state.offset, blocksize=_CODED_BLOCK)
    return torch.cat(codes), state


def small_layer(kind: str, coded_scales: bool) -> nn.Module:
    """A 4-bit layer with random weights, for a probe."""
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(2 * _SMALLEST_BLOCK, 5, True, torch.float32, coded_scales, kind).to("cpu")
