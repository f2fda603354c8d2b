"""Kernels from the Hub, which Hugging Face's `kernels` package sets as the forward of single modules.

Transformers sets them when it loads a model, and again at each `train()` and `eval()`. Ours stay where we
have one, and the Hub's everywhere else.
"""

import inspect
import weakref
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from . import accelerate, liger

PACKAGE = "kernels."
REPOSITORY = "_kernel_repo"
RUNS = "a Hub kernel runs in its place"
HIDES_OURS = "a Hub kernel has replaced its forward; upgrade `kernels`, or patch again"

# What we took off each module, to give it back on an undo: the kernel's function and its repository.
_taken: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _decline(module: nn.Module) -> bool:
    # The Hub is choosing anew, so its earlier choice is void.
    _taken.pop(module, None)
    return False


# `kernelize` passes over the modules of a class that has these members.
OPTING_OUT = {"kernel_condition": staticmethod(_decline)}


def has_kernel(module: nn.Module) -> bool:
    method = module.__dict__.get(accelerate.innermost_forward(module))
    if not isinstance(method, MethodType) or not hasattr(type(module), "kernel_layer_name"):
        return False
    function: Any = method.__func__
    if not isinstance(function, FunctionType) or liger.is_ligers(function):
        return False
    # The mark outlives a forward that someone sets later, but the Hub's is a method of a layer's class.
    is_method = function.__qualname__.endswith(".forward") and not function.__qualname__.endswith(">.forward")
    # Older releases leave no mark, but keep a kernel's code in a folder named for its build.
    return (is_method and REPOSITORY in module.__dict__) or "/build/torch" in function.__code__.co_filename


def follow_class(module: nn.Module) -> None:
    """Take the Hub's kernel off a module whose class opts out, or give it back if the class does not."""
    own, name = vars(module), accelerate.innermost_forward(module)
    if getattr(type(module), "kernel_condition", None) is _decline:
        if has_kernel(module):
            _taken[module] = own.pop(name).__func__, own.pop(REPOSITORY, None)
            if name != "forward":
                own[name] = MethodType(type(module).forward, module)
    elif module in _taken:
        function, repository = _taken.pop(module)
        if name not in own or getattr(own[name], "__func__", None) is type(module).forward:
            own[name] = MethodType(function, module)
            if repository is not None:
                own[REPOSITORY] = repository


def function_in(helper: Any) -> Any:
    """The package, if it is installed, turns a helper function into a module around it."""
    if isinstance(helper, nn.Module) and isinstance(type(helper).forward, FunctionType):
        return inspect.getclosurevars(type(helper).forward).nonlocals.get("func", helper)
    return helper


def helpers_with_kernels(module: nn.Module) -> list[str]:
    return [name for name, helper in vars(module).get("_kernel_funcs", {}).items() if has_kernel(helper)]
