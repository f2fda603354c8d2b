"""Decide whether a batch runs on its real tokens alone."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import graft_of, hiding_forward, upstream_class
from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...graft.guard import Reader, Watched
from ...graft.libraries import bitsandbytes, peft, trl
from ...graft.recognition import Recognition
from ...graft.records import record_of
from ...kernels.runtime.device import has_flash_attention
from ...swaps.attention.documents import Layout
from ...swaps.mixers.documents import STARTS, is_recurrent
from .. import scored
from ..call import Call, check_not_stopped, stop
from ..modules import (
    STOCK,
    check_attention_is_one_of,
    check_is_stock_attention,
    check_known,
    check_unwatched,
    has_attention,
    is_named_as_mixer,
    layers_of,
    modules_in,
    name_of,
)
from . import masks
from .layers import FlatBatch, bucket, documents_for

KERNEL = "real tokens only"
# In the tally of a decoder that takes no notice of positions that start again.
JOINS_DOCUMENTS = "joins documents"

# They run before the batch is flattened.
_BEFORE_THE_LAYERS = ("embed_tokens", "embeddings", "rotary_emb")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size")
# Their modules treat each token alone, or wrap one that does.
_BY_TOKEN = (*STOCK, "torch.nn.", "torch.distributed.", peft.SAVED_MODULES, bitsandbytes.PACKAGE)
_TORCH_BY_TOKEN = {
    "Module", "Sequential", "Identity", "Linear", "Embedding", "Dropout", "ELU", "GELU", "LeakyReLU", "Mish",
    "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softplus", "Tanh",
}  # fmt: skip
# The flash kernel beats attention with a mask however little is dropped. Without it, this much must be.
MIN_DROPPED_SHARE = 1 / 8

STRAY_GRADIENT = (
    "a gradient reached a padded position, as from a loss that reads every position. That step went without "
    "it, and the model keeps its padding from now on; pass unpad=False to keep it from the start"
)


@dataclass
class Mixers:
    """What the decoder's token mixers need of a flattened batch."""

    # Of queries and keys. None where a layer does not tell.
    head_sizes: set[int | None]
    # The layers that have attention, by index.
    attending: set[int]
    # Whether any is a recurrence.
    recurrent: bool = False
    # Whether padding before a row's tokens reaches them, as it does through a bias before a convolution.
    reads_padding: bool = False


def _check_keeps_documents_apart(mixer: nn.Module, reader: Reader) -> None:
    graft = graft_of(mixer)
    swaps = [] if graft is None else [swap for swap in graft.swaps if swap.keeps_documents_apart]
    if graft is None or not swaps or hiding_forward(mixer) is not None:
        raise quiet(Code.MODULE, f"its {name_of(mixer)} cannot keep documents apart")
    # A new attribute may hide a method.
    reader.result(vars(mixer).__len__)
    found = Recognition(graft, mixer, reader, only=swaps[0])
    if not found.runs(swaps[0]):
        why = "".join(f": {fallback.reason}" for fallback in found.fallbacks_of(swaps[0]))
        raise quiet(Code.MODULE, f"its {name_of(mixer)} runs code that does not keep documents apart{why}")


def _is_by_token(module: nn.Module) -> bool:
    """For one of PyTorch's own modules."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return len(module.normalized_shape) == 1
    if isinstance(module, nn.Softmax | nn.LogSoftmax | nn.GLU):
        return module.dim == -1
    return name_of(module) in _TORCH_BY_TOKEN


def survey(decoder: nn.Module, reader: Reader, pads_attention: bool) -> Mixers:
    """Raises `Unsupported` if anything after the embedding would notice a flattened batch."""
    mixers = Mixers(set(), set())
    layers = [set(layer.modules()) for layer in layers_of(decoder, reader)]
    check_known(decoder, reader, _BY_TOKEN)
    if has_attention(decoder):
        implementation = (
            check_attention_is_one_of(("eager", "sdpa"), decoder, reader) if pads_attention else "sdpa"
        )
        masks.check_is_stock(implementation, reader)
    children = [child for name, child in reader.children(decoder).items() if name not in _BEFORE_THE_LAYERS]
    modules = [inner for child in children for inner in modules_in(child, reader)]
    convolutions = {reader.child(module, "conv1d") for module in modules if is_recurrent(module)}
    for module in modules:
        check_unwatched(module, reader, sharding_is_fine=True)
        check_known(module, reader, _BY_TOKEN)
        is_torchs = upstream_class(module).__module__.startswith("torch.nn.modules.")
        if is_torchs and not _is_by_token(module) and module not in convolutions:
            raise quiet(Code.MODULE, f"a {name_of(module)} in it may mix tokens")
        if not is_named_as_mixer(module) and not is_recurrent(module):
            continue
        _check_keeps_documents_apart(module, reader)
        if is_recurrent(module):
            mixers.recurrent = True
            mixers.reads_padding |= getattr(reader.child(module, "in_proj"), "bias", None) is not None
        elif not pads_attention:
            check_is_stock_attention(module, reader, ("sdpa",))
            if reader.attribute(module, "is_causal") is False:
                raise quiet(Code.MASK, "its attention is not causal")
            sizes = (reader.attribute(module, name) for name in _HEAD_SIZE)
            mixers.head_sizes.add(next(filter(None, sizes), None))
            mixers.attending |= {i for i, layer in enumerate(layers) if module in layer}
    return mixers


@dataclass
class _Census:
    """The batch's facts on the host, each of shape [rows, width]."""

    real: numpy.ndarray
    # None if we do not know.
    scored: numpy.ndarray | None
    # Where a packed document begins. None for a batch that cannot be packed.
    starts: numpy.ndarray | None

    def lengths(self) -> list[int]:
        if self.starts is None:
            return self.real.sum(1).tolist()
        return numpy.diff(numpy.flatnonzero(self.starts), append=self.starts.size).tolist()

    def check_padding_is_idle(self, needs_left: str) -> None:
        """`needs_left` is why padding on the left must stay, if it must."""
        real = self.real
        if self.scored is None and not trl.is_the_caller():
            raise quiet(
                Code.PADDING_READ,
                "it got no labels or has a loss of its own, so padded positions may be read",
            )
        if self.scored is not None and (self.scored & ~real).any():
            raise quiet(
                Code.PADDING_READ, "a label is predicted from a padded position; give that label -100"
            )
        after_padding = (real[:, 1:] & ~real[:, :-1]).sum(1)
        if (after_padding + real[:, 0] > 1).any():
            raise quiet(Code.PADDING_SIDE, "a row has padding between its tokens")
        if needs_left and after_padding.any():
            raise quiet(Code.PADDING_SIDE, f"{needs_left}; pad on the right")


def _text_positions(call: Call) -> Tensor | None:
    """Those from which upstream tells packed documents. M-RoPE has them as the first of four axes."""
    positions = call.given.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


def _take_census(call: Call) -> _Census:
    """This is the step's one wait for the device."""
    mask, positions = call.given.get("attention_mask"), _text_positions(call)
    if positions is not None and positions.shape[-1] != call.shape[1]:
        raise quiet(Code.ARGUMENT, "its position_ids have not one value for each token")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != call.inputs.shape[:2]:
            raise quiet(Code.MASK, "its attention mask has not one value for each token")
        flags = None if scored.current.scored is None else scored.current.scored.positions(call.shape)
        if flags is None:
            return _Census(mask.bool().cpu().numpy(), None, None)
        real, counted = torch.stack((mask.bool(), flags.to(mask.device))).cpu().numpy()
        return _Census(real, counted, None)
    real = numpy.ones(call.shape, bool)
    if positions is None:
        return _Census(real, None, None)
    starts = F.pad(positions.diff() != 1, (1, 0), value=True)
    return _Census(real, None, starts.expand(call.shape).cpu().numpy())


def _starts(call: Call, layout: Layout) -> Tensor:
    """True at each row's first token, and where the padded batch's recurrences would have started anew."""
    rows = layout.places[None] // layout.width
    firsts, starts = F.pad(rows.diff() != 0, (1, 0)), call.given.get(STARTS)
    return firsts if starts is None else firsts | layout.flatten(starts).to(rows.device)


def _on_stray_gradient(decoder: "weakref.ref[nn.Module]") -> None:
    if (module := decoder()) is not None:
        stop(
            module,
            KERNEL,
            "dropping the padding",
            Unsupported(Code.PADDING_READ, STRAY_GRADIENT, Severity.WARNING),
        )


class Unpad:
    def __init__(self, pads_attention: bool) -> None:
        self.pads_attention = pads_attention
        self.mixers = Watched(functools.partial(survey, pads_attention=pads_attention))

    def _mixers_for(self, call: Call) -> Mixers:
        check_not_stopped(call.decoder, KERNEL)
        if call.setting("output_attentions"):
            raise quiet(Code.RECORDED_OUTPUTS, "its attention weights are asked for")
        if call.setting("is_causal") is False:
            raise quiet(Code.MASK, "its attention is not causal")
        return self.mixers.current(call.decoder)

    def _needs_left_padding(self, mixers: Mixers) -> str:
        if self.pads_attention:
            return "its attention counts positions from the row's start"
        return "its convolution reads the padding through a bias" if mixers.reads_padding else ""

    def flatten(self, call: Call, replayed_up_to: int) -> FlatBatch | None:
        """None if there is nothing to gain. A batch that may be replayed is filled up to a bucket."""
        call.check_is_ordinary()
        census = _take_census(call)
        lengths, (rows, width) = census.lengths(), call.shape
        real = sum(lengths)
        dropped, packed = rows * width - real, len(lengths) > rows
        may_be_replayed = not self.pads_attention and bucket(real) <= replayed_up_to
        needs_bucket = may_be_replayed and width != bucket(width)
        if not real or not (dropped or needs_bucket or (packed and not self.pads_attention)):
            return None

        if call.given.get("attention_mask") is None and record_of(call.decoder).tally[JOINS_DOCUMENTS]:
            return None
        mixers, device = self._mixers_for(call), call.inputs.device
        dtype = call.matmul_dtype
        flash = not self.pads_attention and all(
            n is not None and has_flash_attention(device, dtype, n) for n in mixers.head_sizes
        )
        if not (flash or packed or dropped >= MIN_DROPPED_SHARE * rows * width):
            return None
        if dropped:
            census.check_padding_is_idle(self._needs_left_padding(mixers))

        bucketed = flash and may_be_replayed
        size = bucket(real) if bucketed else real
        places = numpy.pad(numpy.flatnonzero(census.real), (0, size - real), "edge")
        layout = Layout(torch.from_numpy(places).to(device, non_blocking=True), real, rows, width)
        return FlatBatch(
            layout,
            None if self.pads_attention else documents_for(lengths, size, device, flash, bucketed),
            _starts(call, layout) if mixers.recurrent else None,
            functools.partial(_on_stray_gradient, weakref.ref(call.decoder)),
            masks.Masks(
                call.decoder.config,
                None if (mask := call.given.get("attention_mask")) is None else mask.to(device),
                packed,
                self.pads_attention,
            ),
        )


def describe(decoder: Any) -> str:
    tally = record_of(decoder).tally
    remarks = {
        "dropped": f"{tally['dropped']:,} of {tally['positions']:,} positions were padding, and dropped",
        JOINS_DOCUMENTS: "a packed row keeps the model's own attention, which reads across documents",
    }
    return "; ".join(text for name, text in remarks.items() if tally[name])
