"""Every use of PyTorch's private API, each under a name that says what it is for."""

import contextlib
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch, _pytree

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten

# Modules


FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOK_TABLES = tuple(f"_global{name}" for name in HOOK_TABLES)
GLOBAL_HOOKS = module_globals
CHILDREN, PARAMETERS, COMPILED_CALL = "_modules", "_parameters", "_compiled_call_impl"
# The method by which DataParallel copies a module for one call.
REPLICATE = "_replicate_for_data_parallel"

# `F.linear` itself, which DeepSpeed replaces for the whole process.
STOCK_LINEAR = torch._C._nn.linear
# Likewise, which context parallelism replaces.
STOCK_ATTENTION = torch._C._nn.scaled_dot_product_attention


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Unlike an attribute, an entry of this table is never computed."""
    return module._parameters


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in module.__dict__


def copied_parameters(replica: nn.Module) -> Iterable[str]:
    """The names of the plain attributes that a replica has in place of parameters."""
    return vars(replica)["_former_parameters"]


def wrap_gather(around: Callable[..., Tensor]) -> None:
    """DataParallel then joins each of its replicas' outputs by `around(its own way, device, dim, *parts)`."""
    gather: Any = torch.nn.parallel._functions.Gather
    gather.apply = staticmethod(functools.partial(around, gather.apply))


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` returns, or has been compiled in place."""
    return "_orig_mod" in module._modules or vars(module).get(COMPILED_CALL) is not None


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [getattr(module, name) for module in modules for name in HOOK_TABLES]


@contextlib.contextmanager
def without_hooks(tables: list[dict[int, Any]], is_chosen: Callable[[Any], bool]) -> Iterator[None]:
    """Take the chosen hooks out of these tables, and then put them back in their order."""
    before = [(table, dict(table)) for table in filter(None, tables) if any(map(is_chosen, table.values()))]
    for table, hooks in before:
        for key in [key for key, hook in hooks.items() if is_chosen(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, hooks in before:
            now = {key: hook for key, hook in hooks.items() if key in table or is_chosen(hook)} | table
            table.clear()
            table.update(now)


def is_own_fsdp2_unit(module: Any) -> bool:
    """Whether `fully_shard` was given this module, and not in a list with others."""
    return hasattr(type(module), "_get_fsdp_state") and len(module._get_fsdp_state()._modules) == 1


def fsdp2_policy(unit: Any) -> Any:
    """A unit's mixed precision."""
    return unit._get_fsdp_state()._mp_policy


def fsdp_policy_while_gathered(unit: Any) -> Any:
    """The mixed precision of a unit of FSDP2. None for one of FSDP1, or if a call would shard it again."""
    if not hasattr(type(unit), "_get_fsdp_state"):
        return None
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return None if any(group and group._reshard_after_forward for group in groups) else fsdp2_policy(unit)


# Tensors


# Counts the in-place changes. An inference tensor has no count.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
tensor_without_storage = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
without_python_dispatch = torch._C._DisableTorchDispatch


def refuse_memory(tensor: Tensor, why: str) -> None:
    """C++ code that asks for the memory of one without storage then raises `why`. Not in a CPU build."""
    if refuse := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        with without_subclass_dispatch():
            refuse(tensor.untyped_storage()._cdata, why)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def schema_of(op: Any) -> Any:
    return op._schema


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among its arguments that an ATen op writes to."""
    parameters = schema_of(op).arguments
    named = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    return tree_leaves([named[p.name] for p in parameters if p.alias_info and p.alias_info.is_write])


def is_fused_attention(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an ATen op is the forward pass of one of SDPA's fused kernels, and draws no dropout."""
    name = schema_of(op).name
    if not name.startswith("aten::_scaled_dot_product_") or name.endswith(("_backward", "_math")):
        return False
    named = dict(zip((p.name for p in schema_of(op).arguments), args, strict=False)) | kwargs
    return not named.get("dropout_p")


def is_composite(op: Any) -> bool:
    """Whether an ATen op is written in other ops, and so never reaches a subclass outside inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


class DispatchState:
    """The dispatcher's state where it was made. Inside a subclass's op, autograd and autocast are off."""

    def __init__(self) -> None:
        self.excluded = torch._C._dispatch_tls_local_exclude_set()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        included = torch._C._dispatch_tls_local_include_set()
        with (
            torch._C._ForceDispatchKeyGuard(included, self.excluded),
            torch._C._EnableTorchFunction(),
            forward_ad._set_fwd_grad_enabled(not torch.is_inference_mode_enabled()),
        ):
            yield


def autocast_widens(op: str) -> bool:
    """Whether a GPU's autocast runs this op of ATen's, a norm, in float32. The CPU's does not."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds, without making the host wait for it."""
    torch._assert_async(condition, message)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def copies_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one launch, if they share a dtype."""
    return torch._foreach_mul(list(tensors), 1) if tensors else ()


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor at the same address, which does not keep that memory from being allocated again."""
    owned = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


scaled_matmul = torch._scaled_mm


# Devices. The public forms build Python objects, and every launch asks. A CPU build has neither.


current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
empty_host_cache: Any = getattr(torch._C, "_host_emptyCache", None)
without_any_autocast = torch._C._DisableAutocast


def leave_pool(device: torch.device, pool: Any) -> None:
    """Undo what `capture_begin` told the allocator, unless the `capture_end` that failed has done so."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError as error:
        if "not currently recording" not in str(error):
            raise
    else:
        torch._C._cuda_releasePool(device.index, pool)


# Modes and transforms


dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
under_torch_func = torch._C._are_functorch_transforms_active
# The older vmap, with which autograd batches gradients.
under_legacy_vmap = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)


def ops_are_replayed() -> bool:
    """Whether a tracer or selective checkpointing stores ops' results, and so must see every write."""
    return dispatch_mode_count() > 0 and any(
        mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint"
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def under_dynamo() -> bool:
    """True also in a frame that it has given up on, since it will still trace the frames beneath."""
    return torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def under_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def transform_in_use() -> str | None:
    """The name of whatever now rewrites or records a forward pass, apart from `torch.compile`."""
    if under_torch_func():
        return "torch.func"
    if under_forward_ad():
        return "forward-mode AD"
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if dispatch_mode_count() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return "make_fx"
    return None


# Autograd


graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
saved_tensor_hooks_are_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that walks its arguments on behalf of `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_formula(node: Any) -> bool:
    """Whether a node of autograd's graph is PyTorch's derivative of one op."""
    name = type(node).__name__
    return "Backward" in name and getattr(torch._C._functions, name, None) is type(node)


def is_ddp_sink(node: Any) -> bool:
    """DDP passes a model's outputs through it to find unused parameters. It changes no gradient."""
    return type(node).__name__ == "_DDPSinkBackward"


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_autograd_function() -> bool:
    # Forward-mode gradients are off only there and in inference mode.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class SavedTensorHooks(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]
    # For checkpointing's hooks: a dict that one region's forward pass shares with its recomputation.
    notes: dict[Any, Any] | None = None
    recomputing: bool = False


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """Those of checkpointing, an offloader or whatever else handles the tensors that are saved now."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return None
    pack, unpack = hooks
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return SavedTensorHooks(pack, unpack)
    # Reading a closure is slow, and each pass through a region has a new `pack`.
    if "kernelgraft" not in vars(pack):
        pack.kernelgraft = _checkpointed_region(pack)
    return SavedTensorHooks(pack, unpack, *pack.kernelgraft)


def leave_checkpoints(error: BaseException) -> None:
    """Remove the hooks of the checkpoints that `error` ended. In torch 2.11 its traceback holds them."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def _checkpointed_region(pack: Any) -> tuple[dict[Any, Any] | None, bool]:
    inner = inspect.unwrap(pack)
    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    recomputing = "target_frame_ref" in cells
    if not recomputing and "frame" not in cells:
        return None, False
    frame = cells["target_frame_ref"].cell_contents() if recomputing else cells["frame"].cell_contents
    return vars(frame).setdefault("kernelgraft", {}), recomputing


# Tensor subclasses


def function_called(func: Any) -> Any:
    """In `__torch_function__`: the function that was called, where PyTorch names it or its arguments wrongly.

    One of `F` passes on whatever now has its name, which may be someone's wrapper that is already running.
    And `F.l1_loss` does not pass on its weight.
    """
    if type(func) in (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType) or (
        getattr(func, "__globals__", None) is vars(F) and func.__name__ != "l1_loss"
    ):
        return func
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    code = frame.f_code
    if frame.f_globals is not vars(F) or vars(F).get(code.co_name) is not func:
        return func
    given = tuple(frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
    return FunctionType(code, vars(F), argdefs=given)
