"""Find out whether each layer of a decoder can take a packed batch, and in which form."""

import enum
import functools
import re
from dataclasses import dataclass

from torch import nn

from ...graft.classes import forward_parameters, graft_of, hiding_forward, upstream_class
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import bitsandbytes
from ...graft.libraries.transformers import Implementation
from ...graft.recognition import attribute_counts
from ...graft.swap import Swap
from ...swaps.attention.documents import CountingAttentionSwap, PaddedAttentionSwap
from ...swaps.packed_batch import is_recurrent, separates_documents
from ..modules import (
    POOLER,
    STOCK,
    check_is_stock_attention,
    check_known,
    check_reaches_layers,
    check_unwatched,
    is_mixer,
    layers_of,
    modules_in,
    name_of,
    path_to_layers,
    unwrapped,
)
from . import masks

# They run before the batch is packed, or after it has its shape back.
_OUTSIDE = re.compile(rf"embed|rotary_emb|^(wte|wpe|{POOLER})$")
# Their modules treat each token alone, or wrap one that does. Of PyTorch's own, only those listed do.
BY_TOKEN = (*STOCK, "torch.nn.", "torch.distributed.", bitsandbytes.PACKAGE)
_TORCH_BY_TOKEN = {
    "Module", "Sequential", "Identity", "Linear", "Embedding", "Dropout", "ELU", "GELU", "LeakyReLU", "Mish",
    "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softplus", "Tanh",
}  # fmt: skip


class Attention(enum.Enum):
    NONE = enum.auto()
    # Ours, by document.
    PACKED = enum.auto()
    # The model's own, on rows that are padded again.
    PADDED = enum.auto()


@dataclass
class Packable:
    """What one layer's token mixers need of a packed batch."""

    attention: Attention = Attention.NONE
    # The names of the layer's parameters, and of the one that our attention's mask is given in.
    parameters: tuple[str, ...] = ()
    mask: str = ""
    is_causal: bool = True
    counts_positions: bool = False
    has_sinks: bool = False
    has_recurrence: bool = False
    # Why the padding before a row's tokens matters to them, if it does.
    needs_left_padding: str = ""


def _swap_that_separates_documents(mixer: nn.Module, reader: Reader) -> Swap:
    graft = graft_of(mixer)
    swaps = [] if graft is None else [swap for swap in graft.swaps if separates_documents(swap)]
    if graft is None or not swaps or hiding_forward(mixer) is not None:
        raise quiet(Code.MODULE, f"its {name_of(mixer)} cannot keep documents apart")
    reader.result(functools.partial(attribute_counts, [vars(mixer)]))
    found = graft.recognise(mixer, reader, only=swaps[0])
    if not found.runs(swaps[0]):
        why = "".join(f": {fallback}" for fallback in found.fallbacks_of(swaps[0]))
        code = next((fallback.code for fallback in found.fallbacks_of(swaps[0])), Code.REPLACED)
        raise quiet(code, f"its {name_of(mixer)} runs code that does not keep documents apart{why}")
    return swaps[0]


def _check_is_by_token(module: nn.Module) -> None:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        is_by_token = len(module.normalized_shape) == 1
    elif isinstance(module, nn.Softmax | nn.LogSoftmax | nn.GLU):
        is_by_token = module.dim == -1
    else:
        is_torchs = upstream_class(module).__module__.startswith("torch.nn.modules.")
        is_by_token = not is_torchs or name_of(module) in _TORCH_BY_TOKEN
    if not is_by_token:
        raise quiet(Code.MODULE, f"a {name_of(module)} in it may mix tokens")


def _add_mixer(needs: Packable, mixer: nn.Module, swap: Swap, reader: Reader) -> None:
    if is_recurrent(mixer):
        needs.has_recurrence = True
        if getattr(reader.child(mixer, "in_proj"), "bias", None) is not None:
            needs.needs_left_padding = "its convolution reads the padding through a bias"
    elif isinstance(swap, PaddedAttentionSwap):
        needs.attention = Attention.PADDED
        needs.needs_left_padding = "its attention counts positions from the row's start"
    else:
        masks.check_is_stock(check_is_stock_attention(mixer, reader), reader)
        # A second one attends to an encoder's output, which a packed batch never has.
        if needs.attention is Attention.NONE:
            needs.attention, needs.is_causal = (
                Attention.PACKED,
                reader.attribute(mixer, "is_causal") is not False,
            )
        needs.has_sinks = hasattr(mixer, "sinks")
        needs.counts_positions |= isinstance(swap, CountingAttentionSwap)


def _needs_of(root: nn.Module, reader: Reader) -> Packable:
    needs, convolutions = Packable(), set()
    for module in modules_in(root, reader):
        check_unwatched(module, reader)
        check_known(module, reader, BY_TOKEN)
        if module not in convolutions:
            _check_is_by_token(module)
        if is_mixer(module):
            swap = _swap_that_separates_documents(module, reader)
            _add_mixer(needs, module, swap, reader)
            if is_recurrent(module):
                convolutions.add(reader.child(module, "conv1d"))
    return needs


def embeddings_of(decoder: nn.Module) -> list[nn.Module]:
    return [child for name, child in decoder.named_children() if name != POOLER and _OUTSIDE.search(name)]


def _needs_of_layer(layer: nn.Module, reader: Reader) -> Packable:
    needs = _needs_of(layer, reader)
    needs.parameters = forward_parameters(unwrapped(layer))
    if needs.attention is Attention.PACKED:
        # Zamba2's `attention_mask` is its recurrence's.
        needs.mask = "causal_mask" if "causal_mask" in needs.parameters else "attention_mask"
    return needs


def survey(decoder: nn.Module, reader: Reader) -> list[Packable]:
    """Raises `Unsupported` if anything after the embedding would notice a packed batch."""
    check_reaches_layers(decoder, reader)
    parent = decoder
    for inner in path_to_layers(decoder) or ():
        check_known(parent, reader, BY_TOKEN)
        for name, child in reader.children(parent).items():
            is_other = child is not None and name != inner and not _OUTSIDE.search(name)
            if is_other and _needs_of(child, reader) != Packable():
                raise quiet(Code.MODULE, f"its {name} mixes tokens outside its layers")
        parent = reader.child(parent, inner)
    layers = [_needs_of_layer(layer, reader) for layer in layers_of(decoder, reader)]
    if any(layer.attention is Attention.PADDED for layer in layers):
        known = Implementation.EAGER, Implementation.SDPA
        masks.check_is_stock(check_is_stock_attention(decoder, reader, known), reader)
    return layers
