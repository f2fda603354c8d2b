"""PyTorch's FSDP."""

from torch import nn

# Its hooks gather and release parameters around a call, and do not look at what the module returns.
HOOKS = "torch.distributed.fsdp"
# Both versions set this on every module whose parameters they shard.
MANAGED = "_is_fsdp_managed_module"


def is_sharded(kind: type) -> bool:
    return kind.__name__ == "DTensor"


def gathers(module: nn.Module) -> bool:
    """Whether the module's sharded parameters are plain ones while it is called."""
    return bool(vars(module).get(MANAGED))


def manages(module: nn.Module) -> bool:
    return gathers(module) or type(module).__module__.startswith(HOOKS)
