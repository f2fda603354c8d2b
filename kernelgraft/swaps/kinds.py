"""Tell what kind of module something is, from its class's name and its children. Only a probe is sure."""

import enum
import re

from torch import nn

from ..graft.classes import upstream_class
from ..kernels.runtime.torch_private import children_of, parameters_of
from .children import linear_children
from .gating import activation_child


class Kind(enum.Enum):
    MODEL = enum.auto()
    NORM = enum.auto()
    RELU_SQUARED = enum.auto()
    MLP = enum.auto()
    EXPERTS = enum.auto()
    FORGET_GATE = enum.auto()
    ROTARY_EMBEDDING = enum.auto()
    # Softmax attention.
    ATTENTION = enum.auto()
    DELTA_NET = enum.auto()
    LINEAR_ATTENTION = enum.auto()
    STATE_SPACE = enum.auto()
    OTHER = enum.auto()


TOKEN_MIXERS = (Kind.ATTENTION, Kind.DELTA_NET, Kind.LINEAR_ATTENTION, Kind.STATE_SPACE)

# The first match counts.
_BY_NAME = {
    "^ReLUSquaredActivation$": Kind.RELU_SQUARED,
    "ForgetGate$": Kind.FORGET_GATE,
    "Rotary": Kind.ROTARY_EMBEDDING,
    "GatedDeltaNet$": Kind.DELTA_NET,
    "(Linear|Delta)Attention$": Kind.LINEAR_ATTENTION,
    "(Mixer|MambaLayer)$": Kind.STATE_SPACE,
    "Attention$": Kind.ATTENTION,
}


def classify(module: nn.Module) -> Kind:
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        return Kind.MODEL
    name = upstream_class(module).__name__
    kind = next((kind for pattern, kind in _BY_NAME.items() if re.search(pattern, name)), None)
    if kind is Kind.ATTENTION and Kind.ATTENTION in map(classify, module.children()):
        # BertAttention only holds the attention, and what follows it.
        return Kind.OTHER
    if kind is not None:
        # KimiLinearAttention is that model's softmax attention.
        return Kind.ATTENTION if kind is Kind.LINEAR_ATTENTION and hasattr(module, "is_causal") else kind
    if re.search("(?<!Group)(?<!Batch)(?<!Instance)Norm", name) and not children_of(module):
        return Kind.NORM
    if hasattr(module, "has_gate") or (name.endswith("Experts") and parameters_of(module)):
        return Kind.EXPERTS
    # It calls its children by position, and a proxy replaces them by name.
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return Kind.OTHER
    activates = activation_child(module) is not None or re.search("MLP|Mlp|FeedForward|FFN", name)
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return Kind.MLP if activates and linear_children(module) and not convolves else Kind.OTHER
