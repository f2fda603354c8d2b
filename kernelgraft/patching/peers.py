"""Recognise Liger's and the Hub's kernels on a model, so that the report can name them.

Neither package is imported. What either has taken stays theirs.
"""

import inspect
import sys
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..graft.classes import instance_forward, swaps_of, upstream_class
from .table import Swap

WITHOUT_LIGER = "to use ours, drop that Liger switch, or its call or use_liger_kernel"
WITHOUT_HUB = "to use ours, load the model with use_kernels=False and do not kernelize it"


def _is_ligers(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith("liger_kernel.")


def _has_hub_kernel(module: nn.Module) -> bool:
    method = instance_forward(module)
    if method is None or not hasattr(type(module), "kernel_layer_name"):
        return False
    # Older releases of `kernels` leave no mark, but keep a kernel's code in a folder named for its build.
    code = getattr(method, "__code__", None)
    return "_kernel_repo" in vars(module) or (code is not None and "/build/torch" in code.co_filename)


def hidden_by_peer(module: nn.Module) -> str | None:
    """Why calls of `module` miss its class, if a peer has set a forward on the instance."""
    method = instance_forward(module)
    if method is not None and _is_ligers(inspect.unwrap(method, stop=_is_ligers)):
        return f"Liger has replaced its forward; {WITHOUT_LIGER}"
    if _has_hub_kernel(module):
        return f"a Hub kernel has replaced its forward; {WITHOUT_HUB}"
    return None


def taken_by_peer(module: nn.Module, swap: Swap) -> str | None:
    """Why `swap` has nothing to replace. A probe would run the peer's kernel, and could not tell."""
    upstream = upstream_class(module)
    replaced: dict[str, Any] = {f"{upstream.__name__}.forward": upstream.forward}
    if helper := getattr(swap, "helper", None):
        replaced[helper] = getattr(sys.modules.get(upstream.__module__), helper, None)
    if swap.switch == "fused_loss":
        replaced["F.cross_entropy"] = F.cross_entropy
    for name, code in replaced.items():
        if _is_ligers(code):
            return f"Liger has replaced {name} for the whole process; {WITHOUT_LIGER}"
    return hidden_by_peer(module)


def why_absent(model: nn.Module) -> str:
    """The reason for a class that the architecture should have, and `model` lacks."""
    ligers = sorted({type(module).__name__ for module in model.modules() if _is_ligers(type(module))})
    reason = "the model has no module of this class"
    return f"{reason}, but has Liger's {', '.join(ligers)}; {WITHOUT_LIGER}" if ligers else reason


def notes_on_peers(model: nn.Module) -> tuple[str, ...]:
    """What the entries of a report do not show."""
    notes = []
    if any(vars(module).get("_use_kernels") for module in model.modules()):
        notes.append(
            "use_kernels is on, so Transformers may put Hub kernels in place of ours at any train() or "
            f"eval(); {WITHOUT_HUB}"
        )
    helpers = {
        name
        for module in filter(swaps_of, model.modules())
        for name, helper in vars(module).get("_kernel_funcs", {}).items()
        if _has_hub_kernel(helper)
    }
    if helpers:
        notes.append(
            f"Hub kernels are set for {', '.join(sorted(helpers))}; ours run instead where listed above"
        )
    return tuple(notes)
