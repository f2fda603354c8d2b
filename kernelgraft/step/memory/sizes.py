"""Estimate the bytes that a training step needs, from the shapes of the decoder's modules alone.

The counts follow what our ops save. Where it matters, a layer is measured too, which corrects them.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ...graft.classes import has_swap, swaps_of
from ...graft.guard import Reader
from ...graft.libraries import bitsandbytes, deepspeed, fsdp, peft
from ...graft.records import parent_of
from ...kernels.ops.experts.layout import GROUP_ELEMENTS
from ...swaps.attention.documents import PaddedAttentionSwap
from ...swaps.attention.sinks import SinkAttentionSwap
from ...swaps.experts import holds_experts, is_in_4_bits
from ...swaps.kinds import Kind, classify
from ...swaps.loss.fused import FusedLossSwap
from ...swaps.loss.transform import chunk_size
from ...swaps.packed_batch import has_recurrence
from ..call import any_weight, dtype_in_use
from ..modules import is_mixer, kind_of, layers_of
from .plan import LayerBytes, StepBytes, Tiled

# Whole logits, with a float32 copy and its softmax.
LOGIT_BYTES = 10
# From about this length on, a byte of attention's output spares more matmuls than a byte of a whole layer.
LONG_ROW = 2048


class Workload(NamedTuple):
    """A batch, as its layers get it."""

    tokens: int
    rows: int
    width: int
    packs: bool
    # Of the matmuls' dtype.
    itemsize: int
    is_eager: bool = False
    # The length of the row that the average token is in.
    row: float = 0.0
    accumulates: bool = False


def mixers_of(layer: nn.Module) -> list[str]:
    """The names of the children that mix tokens, or hold a module that does."""
    return [name for name, child in layer.named_children() if any(map(is_mixer, child.modules()))]


def _count(config: Any, name: str) -> int:
    """One if it is not set. Reading a setting that differs between layers as an attribute would raise."""
    value = vars(config).get(config.attribute_map.get(name, name))
    return value if isinstance(value, int) and value > 0 else 1


def _trained_bytes(*modules: nn.Module) -> int:
    """Of this rank's shards, if they are sharded."""
    trained = (p for module in modules for p in module.parameters() if p.requires_grad)
    return sum(fsdp.own_shard(p).nbytes for p in trained)


def _is_cast(parameter: Any) -> bool:
    """Whether autocast keeps a copy of it. FSDP2 casts its weights as it gathers them."""
    return parameter.dtype == torch.float32 and not fsdp.is_sharded(type(parameter))


def _gathered(layer: nn.Module) -> int:
    """The elements that a sharded layer's backward pass holds, in the matmuls' dtype.

    Those are its weights, the next layer's and their buffer, and its whole gradients with theirs in float32.
    """
    sharded = [p for p in layer.parameters() if fsdp.is_sharded(type(p)) or deepspeed.manages(p)]
    return sum(math.prod(deepspeed.whole_shape(p)) * (3 + 3 * p.requires_grad) for p in sharded)


@dataclass
class _Part:
    """A layer's token mixers, or the rest of it. Activations are in elements for each token."""

    kept: float = 0
    # What its backward pass adds at most.
    passing: float = 0
    # The input of its last linear layer, which in a mixer is attention's output.
    inner: int = 0
    norms: int = 0
    # In elements: the float32 weights, which autocast copies, and the most that is dequantised at once.
    cast: int = 0
    dequantised: int = 0

    def _add_linear(self, layer: Any, inputs: int, outputs: int) -> None:
        masks = sum(isinstance(each, nn.Dropout) and each.p > 0 for each in layer.modules())
        self.kept, self.inner = self.kept + outputs + masks * inputs / 2, inputs
        if any(map(bitsandbytes.is_4bit_layer, layer.modules())):
            self.dequantised = max(self.dequantised, inputs * outputs)
        elif any(_is_cast(p) and p.numel() >= inputs * outputs for p in layer.parameters()):
            self.cast += inputs * outputs

    def _add_experts(self, experts: nn.Module, chosen: int, hidden: int) -> None:
        shapes = [shape for shape in bitsandbytes.shapes_in(experts).values() if len(shape) == 3]
        # A sharded weight may have no shape between calls.
        widths = [shape[1] * shape[2] // hidden for shape in shapes] or [0]
        up, inner = max(widths), min(widths)
        self.kept += chosen * up + 2 * hidden
        self.passing = max(
            self.passing, chosen * max(up + inner * (1 + bool(_trained_bytes(experts))), inner + hidden)
        )
        if is_in_4_bits(experts):
            self.dequantised = max(self.dequantised, GROUP_ELEMENTS)
        elif any(map(_is_cast, experts.parameters())):
            self.cast += sum(map(math.prod, shapes))

    def add(self, module: Any, config: Any) -> None:
        kind, before = classify(module), self.kept
        names = ("nx", "nf") if hasattr(module, "nf") else ("in_features", "out_features")
        if holds_experts(module, Reader()):
            chosen = _count(config, "num_experts_per_tok")
            self._add_experts(peft.wrappers_around(module, Reader())[1], chosen, config.hidden_size)
        elif all(isinstance(getattr(module, name, None), int) for name in names):
            self._add_linear(module, *(getattr(module, name) for name in names))
        else:
            self.norms += kind is Kind.NORM
            self.kept += module.out_channels if isinstance(module, nn.Conv1d) else 0
            for child in module.children():
                self.add(child, config)
            if kind is Kind.MLP:
                self.passing = max(self.passing, 2 * (self.kept - before - config.hidden_size))


class _Layer:
    def __init__(self, layer: nn.Module, config: Any) -> None:
        self.mixer, self.rest, names = _Part(), _Part(), mixers_of(layer)
        for name, child in layer.named_children():
            (self.mixer if name in names else self.rest).add(child, config)
        self.hidden, self.heads = config.hidden_size, _count(config, "num_attention_heads")
        self.stream = self.hidden * _count(config, "hc_mult") * _count(config, "hc_count")
        self.gradients = _trained_bytes(layer)
        self.gradients_of_rest = self.gradients - _trained_bytes(*(getattr(layer, name) for name in names))
        self.recurs, self.has_one_mixer = has_recurrence(layer), len(names) <= 1
        self.attends = any(classify(module) is Kind.ATTENTION for module in layer.modules())
        self.pads, self.has_scratch = has_swap(layer, PaddedAttentionSwap), has_swap(layer, SinkAttentionSwap)
        # A recurrence saves its chunks' states, and attention its queries and keys before their norms.
        self.mixer.kept += self.mixer.inner * (5.5 if self.recurs else 1 + 0.75 * min(self.mixer.norms, 2))
        self.mixer.passing = self.mixer.kept - self.hidden * bool(names)
        self.rest.kept += self.hidden * max(0, self.rest.norms - 2) + 2 * self.stream * (
            self.stream > self.hidden
        )

    def of(self, work: Workload, residual: int, correction: float) -> LayerBytes:
        """`residual` is the itemsize of the hidden state, and `correction` its measured size over ours."""
        mixer, rest, size, tokens = self.mixer, self.rest, work.itemsize, work.tokens
        stream, mixed = self.stream * residual, work.rows * work.width if self.pads else tokens
        # For each pair of positions: every head's weight, in two dtypes, or else a mask.
        has_scores = self.attends and work.is_eager and not self.has_scratch and (self.pads or not work.packs)
        pairs = work.rows * work.width**2 * (self.heads * (4 + size) if has_scores else size * self.pads)
        scratch = min(2**31, 12288 * self.heads * mixed) * self.has_scratch
        casts = [size * part.cast * (size < 4) for part in (mixer, rest)]
        of_mixer = mixed * mixer.kept * size + pairs + casts[0]
        of_rest = rest.kept * size + 2 * self.stream * (residual - size)
        kept = correction * (of_mixer + tokens * of_rest + casts[1])
        of_mixer = max(of_mixer, kept - tokens * of_rest - casts[1]) + tokens * (stream + self.hidden * size)
        in_mixer = of_mixer + mixed * mixer.passing * size + pairs + scratch + mixer.dequantised * size
        per_token = of_rest + (rest.passing + self.hidden) * size
        in_rest = of_mixer + casts[1] + rest.dequantised * size
        tiled = Tiled(
            int(in_mixer + 2 * tokens * stream),
            int(in_rest + tokens * stream + self.gradients_of_rest),
            int(per_token + stream),
        )
        return LayerBytes(
            tokens * stream,
            int(kept),
            tokens * (mixer.inner * size + 4 * self.heads) * (self.attends and not self.pads),
            self.gradients,
            int(max(in_mixer + tokens * stream, in_rest + tokens * (per_token - stream), kept)),
            tiled if self.has_one_mixer else None,
        )


class Sizes:
    """Those of one decoder, with its embedding and its head. It holds no module."""

    def __init__(self, decoder: Any) -> None:
        config, layers = decoder.config, layers_of(decoder)
        numbers: dict[Hashable, int] = {}
        self.kinds = [numbers.setdefault(kind_of(layer, Reader()), len(numbers)) for layer in layers]
        self.layers = [_Layer(layers[self.kinds.index(kind)], config) for kind in numbers.values()]
        self.hidden, self.residual = config.hidden_size, dtype_in_use(any_weight(decoder), decoder).itemsize
        self.gradients, self.gathered = _trained_bytes(decoder), max(map(_gathered, layers))
        self.of_embedding = self.gradients - _trained_bytes(*layers)
        model: Any = parent_of(decoder)
        head = getattr(model, "get_output_embeddings", lambda: None)()
        # A multimodal model's head is one module further out.
        has_head = head is not None or getattr(model, "config", config) is not config
        self.vocabulary = getattr(config, "vocab_size", 0) * has_head
        self.of_head = self.of_embedding * has_head if head is None else _trained_bytes(head)
        self.has_whole_logits = head is not None and not any(
            isinstance(s, FusedLossSwap) for s in swaps_of(model)
        )

    def of(self, work: Workload, corrections: Mapping[int, float]) -> StepBytes:
        """`corrections` are by the kind of layer."""
        by_kind = [
            layer.of(work, self.residual, corrections.get(i, 1.0)) for i, layer in enumerate(self.layers)
        ]
        padded, packed = (n * self.hidden * self.residual for n in (work.rows * work.width, work.tokens))
        # With autocast's copy of the head.
        logit_rows = min(chunk_size(self.of_head > 0), work.tokens) + self.hidden * (
            self.residual > work.itemsize
        )
        logits = logit_rows * work.itemsize
        if self.has_whole_logits:
            logits = work.rows * work.width * LOGIT_BYTES
        return StepBytes(
            [by_kind[kind] for kind in self.kinds],
            work.tokens,
            self.gradients + self.of_head,
            throughout=padded + self.of_head + self.gathered * work.itemsize,
            # The last layer's output, its norm's, that in the batch's shape, and their gradients.
            loss=by_kind[0].input + 2 * packed + (padded + packed) * work.packs + logits * self.vocabulary,
            last=self.of_embedding + padded + packed,
            logits=logits * self.vocabulary,
            accumulates=work.accumulates,
            has_long_rows=work.row >= LONG_ROW,
            kinds=self.kinds,
            is_sharded=self.gathered > 0,
        )
