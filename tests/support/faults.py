"""Plants a small fault in a kernel's gradient, to show that a check can fail."""

import contextlib
import dataclasses

import torch

from benchmarks.planting import gradients_through


def kernel_functions():
    functions = torch.autograd.Function.__subclasses__()
    return [cls for cls in functions if cls.__module__.startswith("kernelgraft.kernels.")]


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
