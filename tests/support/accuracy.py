"""The accuracy contract: against float64, at most 1.5 times plain PyTorch's own error, plus one rounding."""

import torch
from torch.utils._pytree import tree_leaves

# With so few, plain PyTorch may be accurate by chance, and its own error is the largest of several draws.
FEW_ELEMENTS = 100


def relative_error(value, truth):
    gap = (value.to(truth.device).double() - truth.double()).norm()
    return float(gap / truth.double().norm()) if gap != 0 else 0.0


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


def own_errors(plain, inputs, gradient):
    found, truth = evaluate(plain, inputs, gradient), evaluate(plain, in_float64(inputs), gradient)
    return found, truth, {name: relative_error(found[name], exact) for name, exact in truth.items()}


def nudged(inputs, seed):
    """Nearly the same inputs, which round differently at every step."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        factor = 1 + 4 * torch.finfo(x.dtype).eps * torch.randn(x.shape, generator=generator).to(x.device)
        return (x.detach() * factor).to(x.dtype).requires_grad_(x.requires_grad)

    return {name: nudge(x) for name, x in inputs.items()}


def assert_accurate(ours, plain, inputs, gradient=incoming_gradient):
    expected, truth, errors = own_errors(plain, inputs, gradient)
    found = evaluate(ours, inputs, gradient)
    assert found.keys() == truth.keys()
    for name, exact in truth.items():
        assert (found[name].shape, found[name].dtype) == (expected[name].shape, expected[name].dtype), name
        error, rounding = relative_error(found[name], exact), torch.finfo(expected[name].dtype).eps
        if error > 1.5 * errors[name] + rounding and exact.numel() <= FEW_ELEMENTS:
            draws = (own_errors(plain, nudged(inputs, seed), gradient)[2][name] for seed in range(12))
            errors[name] = max(errors[name], *draws)
        allowed = 1.5 * errors[name] + rounding
        assert error <= allowed, f"{name} is off by {error:.2e}, where {allowed:.2e} is allowed"
