"""Generate without the hooks of FSDP2 and DeepSpeed, while the program keeps all weights gathered."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ...graft.libraries import deepspeed, fsdp
from ...kernels.runtime.torch_private import fsdp_policy_while_gathered, hook_tables, without_hooks
from ...swaps.children import is_sharding_hook


def _hooks_are_idle(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """Whether they would neither gather, free nor cast anything."""
    modules = list(model.modules())
    if any(fsdp.is_sharded(type(x)) or deepspeed.is_partitioned(x) for x in model.parameters()):
        return False
    if not any(map(fsdp.manages, modules)):
        # TRL removes ZeRO-3's hooks, but for the engine's own on the model, which keep its timers and trace.
        return not any(is_sharding_hook(x) for table in hook_tables(modules[1:]) for x in table.values())
    policies = {fsdp_policy_while_gathered(x) for x in modules if fsdp.is_unit(x)}
    if None in policies or len(policies) != 1:
        return False
    policy = policies.pop()
    dtypes = {x.dtype for x in kwargs.values() if isinstance(x, Tensor) and x.is_floating_point()}
    return dtypes | {policy.output_dtype} <= {None, policy.param_dtype}


@contextlib.contextmanager
def as_unsharded(model: nn.Module, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """The model's calls then start no collective, so each rank may replay or fall back on its own."""
    if not (dist.is_available() and dist.is_initialized() and _hooks_are_idle(model, kwargs)):
        yield
        return
    marked = [own for own in map(vars, model.modules()) if own.get(fsdp.MANAGED)]
    try:
        for own in marked:
            own[fsdp.MANAGED] = False
        with without_hooks(hook_tables(model.modules()), is_sharding_hook):
            yield
    finally:
        for own in marked:
            own[fsdp.MANAGED] = True
