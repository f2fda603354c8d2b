"""A module is patched by setting its `__class__` to a subclass of the same name. It gains no attribute."""

import copyreg
import functools
import inspect
import warnings
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..patching.table import Forward, Swap

MARK = "_kernelgraft_swaps"

# FSDP and parametrizations put subclasses of their own on top, and must stay on top.
_WRAPPER_PACKAGES = ("torch.distributed.", "torch.nn.utils.")


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, ours or upstream's, beneath those that PyTorch has added."""
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith(_WRAPPER_PACKAGES))


def upstream_class(module: nn.Module) -> type[nn.Module]:
    cls = own_class(module)
    return cls.__bases__[0] if MARK in vars(cls) else cls


def swaps_of(module: nn.Module) -> tuple[Swap, ...]:
    return getattr(type(module), MARK, ())


def patched_class(upstream: type[nn.Module], swaps: tuple[Swap, ...]) -> type[nn.Module]:
    if not swaps:
        return upstream
    original: Forward = upstream.forward
    ours = functools.reduce(lambda inner, swap: swap.build(inner), swaps, original)

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Accelerate and TRL keep a reference to this function, which outlives an undo.
        if not isinstance(self, patched):
            return original(self, *args, **kwargs)
        return ours(self, *args, **kwargs)

    setattr(forward, MARK, swaps)

    @functools.wraps(upstream.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # `type(model)(config)` must not inherit this instance's patch.
        if type(self) is patched:
            self.__class__ = upstream
        upstream.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _Blank(patched), (), self.__getstate__()

    members = {
        "__module__": upstream.__module__,
        "__qualname__": upstream.__qualname__,
        "__doc__": upstream.__doc__,
        "__init__": __init__,
        "__reduce_ex__": __reduce_ex__,
        "forward": forward,
        MARK: swaps,
    }
    patched = type(upstream.__name__, (upstream,), members)
    return patched


class _Blank:
    """Makes the empty module that a state is loaded into: patched for a copy, and plain for a pickle.

    A `__deepcopy__` on the class would not do. PEFT's wrapper forwards that name, and would lose itself.
    """

    def __init__(self, patched: type[nn.Module]) -> None:
        self.patched = patched

    def __call__(self) -> nn.Module:
        return object.__new__(self.patched)

    def __reduce__(self) -> tuple[Any, ...]:
        warnings.warn(
            "kernelgraft: a pickle holds the plain Transformers model, so that it loads anywhere. "
            "Patch it again after loading.",
            stacklevel=1,
        )
        return functools.partial, (copyreg._reconstructor, self.patched.__bases__[0], object, None)  # type: ignore[attr-defined]


def _rebased(cls: type, old: type, new: type) -> type:
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    # A wrapper class has a forward only because Transformers' checkpointing gave it one, and will again.
    members = {
        name: value for name, value in vars(cls).items() if name not in ("forward", "__dict__", "__weakref__")
    }
    return type(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), members)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if own_class(module) is cls:
        return
    bound = [
        name for name in ("forward", "_old_forward") if _is_class_forward(module, vars(module).get(name))
    ]
    holders = _parallel_holders(module)
    module.__class__ = _rebased(type(module), own_class(module), cls)
    # Accelerate's device hooks call the method that they found, and leave it behind when removed.
    for name in bound:
        vars(module)[name] = MethodType(type(module).forward, module)
    for holder, name in holders:
        setattr(holder, name, MethodType(type(module).forward, module))


def _is_class_forward(module: nn.Module, method: Any) -> bool:
    function = getattr(method, "__func__", None)
    return function is not None and any(vars(cls).get("forward") is function for cls in type(module).__mro__)


def _parallel_holders(module: nn.Module) -> list[tuple[Any, str]]:
    """Where Transformers' tensor and expert parallelism keep the class's forward, which they wrap.

    Each is an object and one of its attributes: a wrapper's closure cell, or a helper that the wrapper calls.
    """
    holders, seen = [], set()
    waiting: list[Any] = [vars(module).get("forward")]
    while waiting:
        value = waiting.pop()
        package = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
        if id(value) in seen or not (package or "").startswith("transformers.distributed."):
            continue
        seen.add(id(value))
        slots: list[tuple[Any, str]]
        if isinstance(value, FunctionType):
            slots = [(cell, "cell_contents") for cell in value.__closure__ or () if cell != CellType()]
        else:
            slots = [(value, name) for name in getattr(value, "__dict__", ())]
        for slot in slots:
            held = getattr(*slot)
            if isinstance(held, MethodType) and held.__self__ is module and _is_class_forward(module, held):
                holders.append(slot)
            waiting.append(held)
    return holders


def instance_forward(module: nn.Module) -> Forward | None:
    """A forward set on the instance that hides the class's. Accelerate's device hooks hide nothing."""
    method = vars(module).get("_old_forward", vars(module).get("forward"))
    return None if method is None or _is_class_forward(module, method) else method


def is_shadowed(module: nn.Module, swap: Swap) -> bool:
    """Whether calls of `module` would miss `swap`. A wrapper around our forward leads to its mark."""

    def is_marked(function: Any) -> bool:
        return swap in swaps_of(module) and getattr(function, MARK, None) is swaps_of(module)

    method = instance_forward(module)
    if method is None or _parallel_holders(module):
        return False
    return not is_marked(inspect.unwrap(method, stop=is_marked))
