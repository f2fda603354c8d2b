"""Say who has taken a module from us, and what the user can do about it."""

import sys
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..graft.classes import hiding_forward, swaps_of, upstream_class
from ..graft.code import homes_of
from ..graft.fallbacks import Code, Unsupported, quiet, warning
from ..graft.libraries import accelerate, hub, liger, trl
from ..graft.swap import Swap
from ..swaps.attention.rope import RopeSwap, rope_helpers


def hidden_by(module: nn.Module, swap: Swap) -> Unsupported | None:
    """Why calls of `module` miss its class's forward, if they do."""
    forward = hiding_forward(module)
    if forward is None:
        return None
    if trl.has_chunked_head(module):
        return quiet(Code.TRL_HEAD, trl.CHUNKED_HEAD)
    if hub.has_kernel(module):
        if swap.displaces_hub:
            return warning(Code.OTHER_KERNELS, hub.HIDES_OURS)
        return quiet(Code.OTHER_KERNELS, hub.RUNS)
    if reason := liger.hides(forward):
        return Unsupported(Code.OTHER_KERNELS, reason)
    if accelerate.has_captured(module):
        return Unsupported(Code.PATCHED_LATE, accelerate.CAPTURED)
    author = homes_of(forward)[0] or "someone"
    if "forward" not in vars(module):
        return warning(Code.REPLACED, f"{author} has replaced the forward of its patched class")
    return Unsupported(
        Code.REPLACED,
        f"{author} has set a forward on the instance, which runs; if it only wraps, patch before it",
    )


def taken_by_liger(module: nn.Module, swap: Swap) -> Unsupported | None:
    """Why `swap` has nothing to replace. A probe would run Liger's kernel, and could not tell."""
    upstream = upstream_class(module)
    replaced: dict[str, Any] = {f"{upstream.__name__}.forward": upstream.forward}
    for helper in rope_helpers(upstream.forward) if isinstance(swap, RopeSwap) else ():
        replaced[helper] = getattr(sys.modules.get(upstream.__module__), helper, None)
    if swap.switch == "fused_loss":
        replaced["F.cross_entropy"] = F.cross_entropy
    reason = liger.has_replaced(replaced)
    return None if reason is None else Unsupported(Code.OTHER_KERNELS, reason)


def notes_on_peers(model: nn.Module) -> tuple[str, ...]:
    """What the entries of a report do not show."""
    notes = []
    if classes := sorted({type(module).__name__ for module in model.modules() if hub.has_kernel(module)}):
        notes.append(f"Hub kernels are set for {', '.join(classes)}, and run wherever these are called")
    helpers = {
        name for module in filter(swaps_of, model.modules()) for name in hub.helpers_with_kernels(module)
    }
    if helpers:
        notes.append(
            f"Hub kernels are set for {', '.join(sorted(helpers))}; ours run instead where listed above"
        )
    return tuple(notes)
