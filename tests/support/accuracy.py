"""The accuracy contract of an op: its error against float64 is bounded by plain PyTorch's own."""

import math

import torch
from torch.utils._pytree import tree_leaves

from support.tolerance import FEW_ELEMENTS, assert_within, coarsest, error_of, errors_of

ALLOWANCE = 1.5
# In float32 the error is that of the sums, whose order each processor and library chooses for itself. A sum
# of n terms one by one is off by √(n / (2 log₂ n)) times as much as by pairs: 4 times for a tile of 256.
ANY_ORDER_OF_SUMS = 4
# A processor's exponential and reciprocal root may each be off by two steps, and a sigmoid takes both.
APPROXIMATE_FUNCTIONS = 4 * torch.finfo(torch.float32).eps
FURTHER_DRAWS = 12


def one_rounding(dtype):
    """The RMS relative error. It is uniform within half a step, and a step is at most eps of the value."""
    return torch.finfo(dtype).eps / math.sqrt(12)


def allowed_error(plain_error, dtype, roundings=1):
    """For a result in `dtype`. Independent roundings add up as the root of their number."""
    in_float32 = ANY_ORDER_OF_SUMS * plain_error + APPROXIMATE_FUNCTIONS
    # An error as large as a 16-bit rounding does not come from the order of float32 sums.
    in_float32 = min(in_float32, one_rounding(torch.float16))
    return max(ALLOWANCE * plain_error + math.sqrt(roundings) * one_rounding(dtype), in_float32)


def relative_error(value, truth):
    return error_of(value, truth).distance


def needs_gradient(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def outputs_of(function, inputs):
    return [y for y in tree_leaves(function(**inputs)) if y is not None]


def incoming_gradient(output, position):
    """Exact in every dtype, so that all versions of an op are given the same one."""
    generator = torch.Generator().manual_seed(position)
    steps = torch.randint(-64, 65, output.shape, generator=generator)
    return (steps / 32).to(output)


def evaluate(function, inputs, gradient=incoming_gradient):
    """The outputs and the inputs' gradients, by name."""
    outputs = outputs_of(function, inputs)
    results = {f"output {position}": y.detach() for position, y in enumerate(outputs)}
    leaves = {name: x for name, x in inputs.items() if needs_gradient(x)}
    pairs = [(y, gradient(y, position)) for position, y in enumerate(outputs) if y.requires_grad]
    if leaves:
        ys, dys = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(ys, list(leaves.values()), dys)
        results |= {f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
    return results


def in_float64(inputs):
    def widen(x):
        if not isinstance(x, torch.Tensor):
            return x
        # An NPU has no float64.
        moved = x.cpu() if x.device.type == "npu" else x
        return moved.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else moved

    return {name: widen(x) for name, x in inputs.items()}


def plain_and_true(plain, inputs, gradient):
    return evaluate(plain, inputs, gradient), evaluate(plain, in_float64(inputs), gradient)


def nudged(inputs, seed, precision=None):
    """Nearly the same inputs, which round differently at every step, in `precision` or their own dtype."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        eps = torch.finfo(precision or x.dtype).eps
        factor = 1 + 4 * eps * torch.randn(x.shape, generator=generator).to(x.device)
        return (x.detach() * factor).to(x.dtype).requires_grad_(x.requires_grad)

    return {name: nudge(x) for name, x in inputs.items()}


def assert_accurate(ours, plain, inputs, gradient=incoming_gradient, roundings=1):
    """`roundings` counts those to the result's dtype that `ours` makes in a row, and `plain` need not."""
    expected, truth = plain_and_true(plain, inputs, gradient)
    found = evaluate(ours, inputs, gradient)
    assert found.keys() == truth.keys()
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name

    def draws():
        yield errors_of(expected, truth)
        small = [name for name, exact in truth.items() if exact.numel() <= FEW_ELEMENTS]
        for seed in range(FURTHER_DRAWS if small else 0):
            errors = errors_of(*plain_and_true(plain, nudged(inputs, seed), gradient))
            yield {name: errors[name] for name in small}

    def bound(name, plain_error):
        return allowed_error(plain_error, expected[name].dtype, roundings)

    tensors = [x for x in (*inputs.values(), *expected.values()) if isinstance(x, torch.Tensor)]
    assert_within(errors_of(found, truth), draws(), bound, coarsest(*(x.dtype for x in tensors)))
