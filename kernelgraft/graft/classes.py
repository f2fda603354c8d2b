"""Change a forward by its class: a module's `__class__` becomes a subclass of the same name."""

import copyreg
import functools
import inspect
import operator
import warnings
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..kernels.runtime.torch_private import REPLICATE
from .fallbacks import Code, quiet
from .guard import Reader
from .libraries import accelerate, hub, tensor_parallel
from .recognition import KEPT, Graft
from .records import RECORDS, record_of
from .swap import Forward, Part, Recognition, Swap

MARK = "_kernelgraft"

# FSDP and parametrizations put subclasses of their own on top, and must stay on top.
_WRAPPER_PACKAGES = ("torch.distributed.", "torch.nn.utils.")
# The `__module__` that such a subclass gets if its metaclass is `ABCMeta`.
_ABSTRACT = "abc"


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, ours or upstream's, beneath those that PyTorch has added."""
    return next(
        cls
        for cls in type(module).__mro__
        if not cls.__module__.startswith(_WRAPPER_PACKAGES) and cls.__module__ != _ABSTRACT
    )


def graft_of(module: nn.Module) -> Graft | None:
    return getattr(type(module), MARK, None)


def upstream_class(module: nn.Module) -> type[nn.Module]:
    graft = graft_of(module)
    return own_class(module) if graft is None else graft.upstream


def forward_parameters(module: nn.Module) -> tuple[str, ...]:
    """The names of what upstream's forward takes after `self`."""
    return tuple(inspect.signature(upstream_class(module).forward).parameters)[1:]


def swaps_of(module: nn.Module) -> tuple[Swap, ...]:
    graft = graft_of(module)
    return () if graft is None else graft.swaps


def current_parts(module: nn.Module) -> list[Part | None]:
    """The parts that a call of it would run now."""
    graft = graft_of(module)
    return [] if graft is None else [part for _, part in graft.recognition(module).parts]


def has_swap(root: nn.Module, kinds: Any) -> bool:
    """Whether `root`, or a module beneath it, has a swap of `kinds`."""
    return any(isinstance(swap, kinds) for module in root.modules() for swap in swaps_of(module))


def recognise_child(child: nn.Module, kinds: Any, reader: Reader, alone: bool = False) -> Recognition:
    """What `child` runs now. Raises `Unsupported` unless that includes a swap of `kinds`.

    With `alone`, its other swaps are left out.
    """
    reader.attribute(child, "__class__")
    graft = graft_of(child)
    swaps = [swap for swap in swaps_of(child) if isinstance(swap, kinds)]
    if graft is None or not swaps:
        raise quiet(Code.MODULE, f"its {type(child).__name__} does not run on our kernels")
    found = graft.recognise(child, reader, torch.compiler.is_compiling(), swaps[0] if alone else None)
    if not found.runs(swaps[0]):
        causes = "".join(f": {fallback.cause}" for fallback in found.fallbacks_of(swaps[0]))
        raise quiet(Code.MODULE, f"its {type(child).__name__} does not run on our kernels{causes}")
    return found


class _Transparent(type):
    """Makes a patched class stand for upstream's in `isinstance`, `issubclass` and pickles.

    Modules of one upstream class may get different swaps, and so different patched classes.
    """

    def __subclasscheck__(cls, other: type) -> bool:
        return (cls.__bases__[0] if MARK in vars(cls) else cls) in other.__mro__

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(instance.__class__, cls)


def _reduce_class(cls: type) -> Any:
    # A pickle can only name a class, or call a function that returns it.
    return (operator.getitem, (cls.__bases__, 0)) if MARK in vars(cls) else cls.__qualname__


@functools.cache
def _metaclass_over(upstreams: type) -> type:
    metaclass = type("Patched", (_Transparent, upstreams), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def patched_class(upstream: type[nn.Module], swaps: tuple[Swap, ...]) -> type[nn.Module]:
    """A subclass of `upstream` whose forward runs `swaps`."""
    if not swaps:
        return upstream
    graft = Graft(upstream, swaps)

    @functools.wraps(upstream.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Accelerate and TRL keep a reference to this function, which outlives an undo.
        if patched not in self.__class__.__mro__:
            return upstream.forward(self, *args, **kwargs)
        return graft.run(self, args, kwargs)

    setattr(forward, MARK, graft)

    @functools.wraps(upstream.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # `type(model)(config)` must not inherit this instance's patch.
        if type(self) is patched:
            self.__class__ = upstream
        upstream.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if not name.startswith(MARK)}
        return _EmptyModuleFactory(patched), (), state

    def replicate(self: nn.Module) -> nn.Module:
        replica = getattr(upstream, REPLICATE)(self)
        RECORDS[replica] = record = record_of(self)
        record.original = weakref.ref(self)
        return replica

    members: dict[str, Any] = {
        REPLICATE: replicate,
        "__module__": upstream.__module__,
        "__qualname__": upstream.__qualname__,
        "__doc__": upstream.__doc__,
        "__init__": __init__,
        "__reduce_ex__": __reduce_ex__,
        "forward": forward,
        MARK: graft,
    }
    for swap in swaps:
        members |= swap.methods(upstream)
    if any(swap.displaces_hub for swap in swaps):
        members |= hub.OPTING_OUT
    metaclass: Any = type(upstream)
    patched = _metaclass_over(metaclass)(upstream.__name__, (upstream,), members)
    return patched


class _EmptyModuleFactory:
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
    """`cls`, with `new` in place of its base class `old`."""
    if cls is old:
        return new
    if old not in cls.__mro__:
        return cls
    # A wrapper class has a forward only because Transformers' checkpointing gave it one, and will again.
    members = {
        name: value for name, value in vars(cls).items() if name not in ("forward", "__dict__", "__weakref__")
    }
    return type(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), members)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the module's own class, and every bound forward that another library has kept of it."""
    if own_class(module) is cls:
        return
    places = _places_of_class_forward(module)
    module.__class__ = _rebased(type(module), own_class(module), cls)
    for holder, name in places:
        setattr(holder, name, MethodType(type(module).forward, module))
    refresh(module)


def refresh(module: nn.Module) -> None:
    """Have the next call recognise the module anew, and reach its class."""
    vars(module).pop(KEPT, None)
    hub.follow_class(module)


def _is_class_forward(module: nn.Module, method: Any) -> bool:
    function = getattr(method, "__func__", None)
    return function is not None and any(
        cls.__dict__.get("forward") is function for cls in type(module).__mro__
    )


def _parallel_places(module: nn.Module) -> list[tuple[Any, str]]:
    places = tensor_parallel.places_of_methods(module)
    return [place for place in places if _is_class_forward(module, getattr(*place))]


def _places_of_class_forward(module: nn.Module) -> list[tuple[Any, str]]:
    """Each object and attribute in which another library keeps the module's bound forward, to call it."""
    names = [name for name in accelerate.FORWARDS if _is_class_forward(module, vars(module).get(name))]
    return [*((module, name) for name in names), *_parallel_places(module)]


def instance_forward(module: nn.Module) -> Forward | None:
    """A forward set on the instance that hides the class's. Accelerate's device hooks hide nothing."""
    method = module.__dict__.get(accelerate.innermost_forward(module))
    return None if method is None or _is_class_forward(module, method) else method


def hiding_forward(module: nn.Module) -> Forward | None:
    """What calls of `module` reach in place of its patched class's forward. A wrapper around ours is fine."""

    def is_ours(function: Any) -> bool:
        return graft is not None and getattr(function, MARK, None) is graft

    graft, method = graft_of(module), instance_forward(module)
    if method is None or _parallel_places(module):
        if graft is None:
            return None
        method = type(module).forward
    return None if is_ours(inspect.unwrap(method, stop=is_ours)) else method
