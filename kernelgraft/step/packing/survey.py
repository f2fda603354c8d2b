"""Find out whether each layer of a decoder can take a packed batch, and in which form."""

import enum
from dataclasses import dataclass, field

from torch import nn

from ...graft.classes import graft_of, hiding_forward, upstream_class
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import bitsandbytes, peft
from ...graft.swap import Swap
from ...swaps.attention.documents import PaddedAttentionSwap
from ...swaps.kinds import TOKEN_MIXERS, classify
from ...swaps.packed_batch import is_recurrent, separates_documents
from ..modules import (
    LAYERS,
    STOCK,
    check_attention_is_one_of,
    check_is_stock_attention,
    check_known,
    check_unwatched,
    layers_of,
    modules_in,
    name_of,
)
from . import masks

# They run before the batch is packed.
_BEFORE_THE_LAYERS = ("embed_tokens", "embeddings", "rotary_emb")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size")
# Their modules treat each token alone, or wrap one that does. Of PyTorch's own, only those listed do.
_BY_TOKEN = (*STOCK, "torch.nn.", "torch.distributed.", peft.SAVED_MODULES, bitsandbytes.PACKAGE)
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
    # Of packed attention's queries and keys. None where a module does not tell.
    head_sizes: set[int | None] = field(default_factory=set)
    has_recurrence: bool = False
    # Why the padding before a row's tokens matters to them, if it does.
    needs_left_padding: str = ""


def _swap_that_separates_documents(mixer: nn.Module, reader: Reader) -> Swap:
    graft = graft_of(mixer)
    swaps = [] if graft is None else [swap for swap in graft.swaps if separates_documents(swap)]
    if graft is None or not swaps or hiding_forward(mixer) is not None:
        raise quiet(Code.MODULE, f"its {name_of(mixer)} cannot keep documents apart")
    # A new attribute may hide a method.
    reader.result(vars(mixer).__len__)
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
        masks.check_is_stock(check_attention_is_one_of(("eager", "sdpa"), mixer, reader), reader)
        needs.attention = Attention.PADDED
        needs.needs_left_padding = "its attention counts positions from the row's start"
    else:
        check_is_stock_attention(mixer, reader, ("sdpa",))
        masks.check_is_stock("sdpa", reader)
        if reader.attribute(mixer, "is_causal") is False:
            raise quiet(Code.MASK, "its attention is not causal")
        needs.attention = Attention.PACKED
        needs.head_sizes.add(next(filter(None, (reader.attribute(mixer, name) for name in _HEAD_SIZE)), None))


def _needs_of(root: nn.Module, reader: Reader) -> Packable:
    needs, convolutions = Packable(), set()
    for module in modules_in(root, reader):
        check_unwatched(module, reader, sharding_is_fine=True)
        check_known(module, reader, _BY_TOKEN)
        if module not in convolutions:
            _check_is_by_token(module)
        if classify(module) in TOKEN_MIXERS or is_recurrent(module):
            swap = _swap_that_separates_documents(module, reader)
            _add_mixer(needs, module, swap, reader)
            if is_recurrent(module):
                convolutions.add(reader.child(module, "conv1d"))
    return needs


def survey(decoder: nn.Module, reader: Reader) -> list[Packable]:
    """Raises `Unsupported` if anything after the embedding would notice a packed batch."""
    check_known(decoder, reader, _BY_TOKEN)
    for name, child in reader.children(decoder).items():
        is_other = child is not None and name not in (*_BEFORE_THE_LAYERS, LAYERS)
        if is_other and _needs_of(child, reader) != Packable():
            raise quiet(Code.MODULE, f"its {name} mixes tokens outside its layers")
    return [_needs_of(layer, reader) for layer in layers_of(decoder, reader)]
