"""PyTorch's FSDP, and the wrappers that its activation checkpointing puts around modules."""

from typing import Any

from torch import nn

from ...kernels.runtime.torch_private import children_of
from ..proxy import Proxy

# Its hooks gather and release parameters around a call, and do not look at what the module returns.
HOOKS = "torch.distributed.fsdp"
# Both versions set this on every module whose parameters they shard.
MANAGED = "_is_fsdp_managed_module"
# The child of a wrapper of FSDP1's.
WRAPPED = "_fsdp_wrapped_module"
# The child of a `checkpoint_wrapper` or an `offload_wrapper`.
CHECKPOINTED = "_checkpoint_wrapped_module"


def is_sharded(kind: type) -> bool:
    return kind.__name__ == "DTensor"


def own_shard(parameter: Any) -> Any:
    """This rank's part of a parameter, which is all of it unless FSDP2 has sharded it."""
    return parameter.detach().to_local() if is_sharded(type(parameter)) else parameter


def gathers(module: nn.Module) -> bool:
    """Whether the module's sharded parameters are plain ones while it is called."""
    return bool(vars(module).get(MANAGED))


def between_calls(reader: Any) -> Any:
    """A reader that finds each module's parameters as its next call will."""

    def parameter_kind(child: nn.Module, name: str) -> tuple[type, Any]:
        kind, dtype = reader.parameter_kind(child, name)
        return nn.Parameter if is_sharded(kind) and gathers(child) else kind, dtype

    return Proxy(reader, parameter_kind=parameter_kind)


def is_wrapper(module: nn.Module) -> bool:
    """FSDP1 puts one around each unit, where FSDP2 changes the unit's class."""
    return type(module).__name__ == "FullyShardedDataParallel"


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return CHECKPOINTED in children_of(module)


def may_be_reentrant(wrapper: nn.Module) -> bool:
    """Whether a `checkpoint_wrapper` may run its first pass without gradients, by anyone's function."""
    function = vars(wrapper).get("checkpoint_fn")
    return function is not None and getattr(function, "keywords", {}).get("use_reentrant") is not False


def is_unit(module: nn.Module) -> bool:
    return any(cls.__module__.startswith(HOOKS) for cls in type(module).__mro__)


def manages(module: nn.Module) -> bool:
    return gathers(module) or type(module).__module__.startswith(HOOKS)
