"""Propose swaps for a module from its name, children and attributes. Only a probe accepts one."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

from ..graft.classes import upstream_class
from ..graft.swap import Swap
from ..kernels.runtime.torch_private import children_of, parameters_of
from ..step.decoder import DecoderSwap
from ..step.modules import LAYERS
from ..swaps.activation import ActivationSwap, ReLUSquaredSwap
from ..swaps.attention.documents import DocumentAttentionSwap, PaddedAttentionSwap
from ..swaps.attention.projections import ProjectionsSwap, has_projections
from ..swaps.attention.rope import RopeSwap, rope_helpers
from ..swaps.children import linear_children
from ..swaps.experts import ExpertsSwap
from ..swaps.gating import activation_child
from ..swaps.mixers.documents import BACKBONE, DocumentsSwap, PassBoundariesSwap
from ..swaps.mixers.kda import ForgetGateSwap, KDASwap
from ..swaps.mixers.mamba2 import Mamba2Swap
from ..swaps.norm import GatedRMSNormSwap, LayerNormSwap, RMSNormSwap

_NORM = re.compile("(?<!Group)(?<!Batch)(?<!Instance)Norm")
_MLP = re.compile("MLP|Mlp|FeedForward|FFN")


def _for_a_norm(module: nn.Module) -> Swap:
    cls = upstream_class(module)
    if "gate" in inspect.signature(cls.forward).parameters:
        return GatedRMSNormSwap()
    return LayerNormSwap() if "LayerNorm" in cls.__name__ else RMSNormSwap()


def _is_mlp(module: nn.Module) -> bool:
    layers, name = linear_children(module), activation_child(module)
    if name is None:
        return len(layers) > 1 and _MLP.search(upstream_class(module).__name__) is not None
    mixes_tokens = any(isinstance(child, nn.Conv1d) for child in module.children())
    has_own_swap = upstream_class(getattr(module, name)).__name__ == "ReLUSquaredActivation"
    return bool(layers) and not mixes_tokens and not has_own_swap


def _for_a_mixer(module: nn.Module) -> tuple[Swap, ...]:
    parts = {*children_of(module), *parameters_of(module)}
    if parts >= {"in_proj", "conv1d", "A_log", "dt_bias", "D"}:
        return (Mamba2Swap(),)
    if parts >= {"conv1d", "forget_gate"} and has_projections(module):
        return KDASwap(), ProjectionsSwap()
    return ()


def proposals(path: str, module: nn.Module, pads_attention: bool) -> Iterator[Swap]:
    """`pads_attention` is for a model whose attention SDPA cannot reproduce, and so needs its rows back."""
    from transformers import PreTrainedModel

    cls, children = upstream_class(module), children_of(module)
    if _NORM.search(cls.__name__) and not children:
        yield _for_a_norm(module)
    elif cls.__name__ == "ReLUSquaredActivation":
        yield ReLUSquaredSwap()
    elif hasattr(module, "has_gate") or (cls.__name__.endswith("Experts") and parameters_of(module)):
        yield ExpertsSwap()
    elif isinstance(module, PreTrainedModel):
        if isinstance(children.get(LAYERS), nn.ModuleList):
            if any(map(_for_a_mixer, module.modules())):
                yield DocumentsSwap()
            yield DecoderSwap()
        elif BACKBONE in children and any(map(_for_a_mixer, module.modules())):
            yield PassBoundariesSwap(BACKBONE)
    elif swaps := _for_a_mixer(module):
        yield from swaps
    elif cls.__name__.endswith("ForgetGate"):
        yield ForgetGateSwap()
    elif _is_mlp(module):
        yield ActivationSwap()
    elif children:
        if rope_helpers(cls.forward):
            yield RopeSwap()
        if cls.__name__.endswith("Attention"):
            # Attention to another sequence would make its keys and values twice.
            if has_projections(module) and not re.search("cross|encoder_attn", path.rpartition(".")[2]):
                yield ProjectionsSwap()
            yield PaddedAttentionSwap() if pads_attention else DocumentAttentionSwap()
