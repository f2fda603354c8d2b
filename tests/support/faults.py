"""Plants a small fault in a kernel's gradient, to show that a check can fail."""

import contextlib
import dataclasses
from unittest import mock

from kernelgraft.kernels.runtime.function import OpFunction
from kernelgraft.verify.ops import THROUGH_ADAPTERS


def gradients_through(function, change):
    """While active, `change` gets the position and the value of each gradient that `function` makes."""
    original = function.backward

    def backward(ctx, *incoming):
        found = original(ctx, *incoming)
        found = found if isinstance(found, tuple) else (found,)
        return tuple(None if g is None else change(position, g) for position, g in enumerate(found))

    return mock.patch.object(function, "backward", staticmethod(backward))


@contextlib.contextmanager
def every_gradient_scaled(factor):
    with contextlib.ExitStack() as faults:
        for function in kernel_functions():
            faults.enter_context(gradients_through(function, lambda _, gradient: factor * gradient))
        yield


def caught(verdict):
    """For each gradient of each op, whether its scale failed in any of the op's calls."""
    found = {}
    for scale in (scale for part in verdict.parts for scale in part.scales):
        if "gradient" in scale.name and not scale.name.endswith(THROUGH_ADAPTERS):
            found[scale.name] = found.get(scale.name, False) or not scale.ok
    return found


def kernel_functions():
    return OpFunction.__subclasses__()


def gradients_made_by(run):
    """Each (autograd function, input position) for which `run()` computes a gradient."""
    made = {}
    with contextlib.ExitStack() as stack:
        for function in kernel_functions():

            def note(position, gradient, function=function):
                made[function, position] = None
                return gradient

            stack.enter_context(gradients_through(function, note))
        run()
    return list(made)


def scaled_by(factor, function, position):
    return gradients_through(function, lambda at, found: found * factor if at == position else found)


def one_percent_off(function, position):
    return scaled_by(1.01, function, position)


def one_percent_off_in(op, name):
    """The row `op`, with a fault in the gradient of its input `name`."""

    def ours(**inputs):
        alias = inputs[name].view_as(inputs[name])
        alias.register_hook(lambda gradient: gradient * 1.01)
        return op.ours(**inputs | {name: alias})

    return dataclasses.replace(op, ours=ours)
