"""Teach kernelgraft an architecture from outside the package."""

import warnings
from collections.abc import Sequence

from torch import nn

from .graft.swap import Swap
from .patching.table import ADDED, ARCHITECTURES, Architecture, Rule, register
from .swaps.activation import ReLUSquaredSwap
from .swaps.attention.projections import ProjectionsSwap
from .swaps.attention.rope import RopeSwap
from .swaps.experts import ExpertsSwap
from .swaps.loss.fused import FusedLossSwap
from .swaps.mlp import GatedMLPSwap
from .swaps.norm import RMSNormSwap

__all__ = ["add_architecture"]

_Class = type[nn.Module] | str

KINDS: dict[str, tuple[Swap, ...]] = {
    "rms_norm": (RMSNormSwap(),),
    "swiglu_mlp": (GatedMLPSwap(),),
    "relu_squared": (ReLUSquaredSwap(),),
    "attention": (RopeSwap(), ProjectionsSwap()),
    "experts": (ExpertsSwap(),),
    "causal_lm": (FusedLossSwap(),),
}


def _names(kind: str, given: object) -> list[str]:
    if kind not in KINDS:
        raise TypeError(f"add_architecture: unknown kind {kind!r}; the kinds are {', '.join(KINDS)}")
    names = []
    for cls in given if isinstance(given, list | tuple) and given else [given]:
        if isinstance(cls, type) and issubclass(cls, nn.Module):
            names.append(cls.__name__)
        elif isinstance(cls, str) and cls.isidentifier():
            names.append(cls)
        else:
            raise TypeError(f"add_architecture: {kind} takes module classes or their names, but got {cls!r}")
    return names


def add_architecture(model_type: str, /, **kinds: _Class | Sequence[_Class]) -> None:
    """Name the parts of models whose config has `model_type`, where `apply_kernels` would not find them.

    Each keyword is a kind of module: `rms_norm`, `swiglu_mlp`, `relu_squared`, `attention`, `experts` or
    `causal_lm`. Its value is the architecture's class of that kind, the name of the class, or a list of
    either. A class that computes something else is left alone when a model is patched, with a warning.
    """
    if not isinstance(model_type, str) or not model_type:
        raise TypeError(f"add_architecture: expected a config's model_type, but got {model_type!r}")
    if not kinds:
        raise TypeError(f"add_architecture: name the class of at least one of {', '.join(KINDS)}")
    rules = tuple(
        Rule(name, swap)
        for kind, given in kinds.items()
        for name in _names(kind, given)
        for swap in KINDS[kind]
    )
    model_type = model_type.removesuffix("_text")
    if model_type in ARCHITECTURES and ARCHITECTURES[model_type].family != ADDED:
        # No error, because a later release may learn the type, and the caller's script must go on working.
        warnings.warn(f"kernelgraft supports {model_type!r} already, and keeps its own table", stacklevel=2)
    else:
        register(Architecture(model_type, ADDED, rules))
