"""Call-time checks. Other libraries may wrap, hook or shard a module after it is patched."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals

from ..kernels.runtime.device import KERNEL_DTYPES

# These gather and release parameters around a call, and do not look at what the module returns.
SHARDING_PACKAGES = ("torch.distributed.fsdp", "deepspeed.")


def tensor_obstacle(*tensors: Tensor | None) -> str | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return f"it was given a {type(tensor).__name__}"
        if tensor.dtype not in KERNEL_DTYPES:
            return f"it was given {tensor.dtype}"
    return None


def hooks_of(module: nn.Module) -> list[object]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def all_from(packages: tuple[str, ...], hooks: Iterable[object]) -> bool:
    return all((getattr(hook, "__module__", None) or "").startswith(packages) for hook in hooks)


def has_user_hook(module: nn.Module) -> bool:
    """Whether someone expects to see what goes into or comes out of `module`."""
    if not torch.compiler.is_compiling() and module_internals._has_any_global_hook():
        return True
    return not all_from(SHARDING_PACKAGES, hooks_of(module))


def silu_obstacle(activation: nn.Module) -> str | None:
    """Why a kernel may not compute SiLU in place of calling `activation`, if it may not."""
    name = type(activation).__name__
    if name not in ("SiLU", "SiLUActivation"):
        return f"its activation is {name}, not SiLU"
    return "its activation has a hook" if has_user_hook(activation) else None
