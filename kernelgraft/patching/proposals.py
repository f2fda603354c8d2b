"""Propose swaps for a module from its name, children and attributes. Only a probe accepts one."""

import re
from collections.abc import Iterator

from torch import nn

from ..graft.classes import forward_parameters, upstream_class
from ..graft.swap import Swap
from ..kernels.runtime.torch_private import children_of
from ..step.decoder import DecoderSwap
from ..step.modules import path_to_layers
from ..swaps import older_transformers
from ..swaps.activation import ActivationSwap, ReLUSquaredSwap
from ..swaps.attention.documents import CountingAttentionSwap, DocumentAttentionSwap, PaddedAttentionSwap
from ..swaps.attention.interface import interface_in
from ..swaps.attention.projections import ProjectionsSwap, has_projections
from ..swaps.attention.rope import RopeSwap, rope_helpers
from ..swaps.attention.vision import VisionAttentionSwap, packs_images
from ..swaps.children import linear_children
from ..swaps.dense_experts import DenseExpertsSwap
from ..swaps.experts import ExpertsSwap, is_dense
from ..swaps.gating import activation_child
from ..swaps.kinds import Kind, classify
from ..swaps.mixers.documents import DocumentsSwap
from ..swaps.mixers.kda import ForgetGateSwap, KDASwap, is_kda
from ..swaps.mixers.mamba2 import Mamba2Swap, is_mamba2
from ..swaps.norm import GatedRMSNormSwap, LayerNormSwap, RMSNormSwap

_BY_KIND = {
    Kind.RELU_SQUARED: ReLUSquaredSwap(),
    Kind.EXPERTS: ExpertsSwap(),
    Kind.FORGET_GATE: ForgetGateSwap(),
}


def _for_a_norm(module: nn.Module) -> Swap:
    if "gate" in forward_parameters(module):
        return GatedRMSNormSwap()
    return LayerNormSwap() if "LayerNorm" in upstream_class(module).__name__ else RMSNormSwap()


def _for_a_mixer(module: nn.Module) -> tuple[Swap, ...]:
    if is_mamba2(module):
        return (Mamba2Swap(),)
    return (KDASwap(), ProjectionsSwap()) if is_kda(module) else ()


def _for_a_packed_batch(attention: nn.Module) -> Swap:
    picks_keys = any(hasattr(attention, name) for name in ("indexer", "compressor"))
    if picks_keys or interface_in(upstream_class(attention).forward) is None:
        return PaddedAttentionSwap()
    return CountingAttentionSwap() if hasattr(attention, "floor_scale") else DocumentAttentionSwap()


def _has_activation_to_swap(mlp: nn.Module) -> bool:
    """Whether it activates by a child other than ReLU², which has its own swap, or between two layers."""
    name = activation_child(mlp)
    if name is None:
        return len(linear_children(mlp)) > 1
    return classify(getattr(mlp, name)) is not Kind.RELU_SQUARED


def tower_proposals(module: nn.Module) -> Iterator[Swap]:
    """The swaps to probe in a vision or audio tower, or in a projector. Full rows stay with SDPA."""
    kind = classify(module)
    if kind is Kind.NORM:
        yield _for_a_norm(module)
    elif kind is Kind.MLP and _has_activation_to_swap(module):
        yield ActivationSwap()
    elif kind is Kind.ATTENTION:
        if rope_helpers(upstream_class(module).forward):
            yield RopeSwap()
        if packs_images(module):
            yield VisionAttentionSwap()


def proposals(path: str, module: nn.Module) -> Iterator[Swap]:
    """The swaps to probe on `module`, from the outside in."""
    kind, children = classify(module), children_of(module)
    yield from older_transformers.proposals(module)
    if kind is Kind.NORM:
        yield _for_a_norm(module)
    elif kind is Kind.EXPERTS and is_dense(module):
        yield DenseExpertsSwap()
    elif kind in _BY_KIND:
        yield _BY_KIND[kind]
    elif kind is Kind.MODEL:
        if path_to_layers(module) and "input_ids" in forward_parameters(module):
            if any(map(_for_a_mixer, module.modules())):
                yield DocumentsSwap()
            yield DecoderSwap()
    elif swaps := _for_a_mixer(module):
        yield from swaps
    elif kind is Kind.MLP and _has_activation_to_swap(module):
        yield ActivationSwap()
    elif children:
        if rope_helpers(upstream_class(module).forward):
            yield RopeSwap()
        if kind is Kind.ATTENTION:
            # Attention to another sequence would make its keys and values twice.
            if has_projections(module) and not re.search("cross|encoder_attn", path.rpartition(".")[2]):
                yield ProjectionsSwap()
            yield _for_a_packed_batch(module)
