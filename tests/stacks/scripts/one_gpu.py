"""Two ranks on one GPU, over gloo."""

import functools
import os

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

# Gloo broadcasts and all-reduces a GPU's tensors itself. Each of these writes to its first argument.
STAGED = (
    "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "gather_", "scatter_", "reduce_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
)  # fmt: skip


@torch.no_grad()
def _through_the_host(op, outputs, *args, **kwargs):
    copies, args = tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), (outputs, args))
    targets = copies
    if op is torch.ops.c10d._allgather_base_.default:
        # NCCL minds only the numbers of elements, and gloo their shapes.
        targets, args = copies.view(-1), (args[0].reshape(-1), *args[1:])
    with torch._C._AutoDispatchBelowAutograd():
        result = op(targets, *args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    for output, copy in zip(tree_leaves(outputs), tree_leaves(copies), strict=True):
        output.data.copy_(copy)
    return (outputs, work) if isinstance(result, tuple) else work


@functools.cache
def share_one_gpu(key="CUDA"):
    """NCCL refuses two ranks on one card. The result holds the staged collectives, and must stay alive."""
    # Each rank takes itself for the only one on its machine.
    os.environ["LOCAL_RANK"] = "0"
    library = torch.library.Library("c10d", "IMPL")
    for name in STAGED:
        library.impl(name, functools.partial(_through_the_host, getattr(torch.ops.c10d, name).default), key)
    # Under the plain name, a device mesh would start NCCL beside it.
    dist.init_process_group("cpu:gloo,cuda:gloo")
    return library
