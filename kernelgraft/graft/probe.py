"""Compare upstream's formula with ours on a small copy of a module.

A small copy has the module's settings but weights of its own on the CPU, so the real ones may be on `meta`,
sharded or quantised.
"""

import contextlib
import functools
import re
import statistics
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..kernels.runtime.device import reference_only
from ..kernels.runtime.torch_private import (
    CHILDREN,
    COMPILED_CALL,
    children_of,
    parameters_of,
    tree_leaves,
    without_any_autocast,
    without_dispatch_modes,
)
from .classes import upstream_class
from .fallbacks import Code, Unsupported, quiet
from .libraries import accelerate
from .recognition import KEPT, forward_with
from .records import running
from .swap import Forward, Swap

T = TypeVar("T")
WIDTH = 16

# Float32 formulas that agree differ by about 1e-6; a changed formula differs by far more.
TOLERANCE = 1e-4

_ADDED_BY_OTHERS = (*accelerate.ATTRIBUTES, COMPILED_CALL, KEPT)
_checked: dict[Hashable, Unsupported | None] = {}


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Shield a probe from the caller's modes, and the caller's random state from the probe."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        # For every device: some modules ask about the GPU's autocast whatever their input.
        without_any_autocast(),
        without_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
        reference_only(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def other_formula(how: str) -> Unsupported:
    """The fallback for a module that is not built as the kernel's formula is."""
    return Unsupported(
        Code.FORMULA,
        how,
        advice="if it is remote code, load Transformers' own class, or turn this switch off",
    )


def run_probe(probe: Callable[[], None]) -> Unsupported | None:
    """Run a probe in isolation. Whatever goes wrong in it is a reason not to swap."""
    outer, running.module = running.module, None
    try:
        with isolated():
            probe()
    except Unsupported as fallback:
        return fallback.copy()
    except Exception as error:
        # A small copy has only the parts of our formula, so either side may have asked for the attribute.
        missing = isinstance(error, AttributeError) and re.search(r"has no attribute '(\w+)'", str(error))
        if missing:
            return other_formula(f"it and the kernel's formula differ in having {missing[1]}")
        return other_formula(f"its forward fails on a small copy ({type(error).__name__}: {error})")
    finally:
        running.module = outer
    return None


def check_once(key: Hashable, what: str, run: Callable[[], tuple[list[Tensor], list[Tensor]]]) -> None:
    """Raise unless another library's layer agrees with ours. `run` returns both results, once for each `key`.

    It saves no tensor, since a checkpointed layer may be the first to ask.
    """

    @torch.no_grad()
    def probe() -> None:
        if not agree(*run()):
            raise Unsupported(Code.FORMULA, "it computes another formula than the fused one")

    if key not in _checked:
        _checked[key] = run_probe(probe)
    if fallback := _checked[key]:
        raise quiet(Code.FORMULA, f"{what} was probed, and {fallback.cause}")


def first_accepted(candidates: Iterable[T], probe: Callable[[T], None]) -> T:
    """The first candidate that passes `probe`. If none does, raises the first one's fallback."""
    fallbacks = []
    for candidate in candidates:
        fallback = run_probe(functools.partial(probe, candidate))
        if fallback is None:
            return candidate
        fallbacks.append(fallback)
    raise fallbacks[0] if fallbacks else other_formula("it has no form that we know")


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def rows_of_every_scale(*shape: int) -> Tensor:
    """An input [1, 4, *shape], with tiny rows to expose an epsilon and large ones to expose a clamp."""
    scales = torch.tensor([1e-3, 0.1, 1.0, 50.0], dtype=torch.float32)
    return (noise(1, 4, *shape) + 0.5) * scales.view(1, 4, *(1 for _ in shape))


def bare(cls: type[nn.Module], parameters: Mapping[str, Tensor | None]) -> nn.Module:
    """A module made without its constructor or `register_parameter`, which a loader may have redirected."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    for name, value in parameters.items():
        parameters_of(module)[name] = None if value is None else nn.Parameter(value)
    return module


def small_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Module:
    weight = noise(outputs, inputs) / inputs**0.5
    linear = bare(nn.Linear, {"weight": weight, "bias": noise(outputs) / 10 if bias else None})
    vars(linear).update(in_features=inputs, out_features=outputs)
    return linear


def probe_copy(
    module: nn.Module,
    parameters: Mapping[str, Tensor] | None = None,
    children: Mapping[str, nn.Module] | None = None,
    **settings: Any,
) -> nn.Module:
    """A hook-free module of upstream's class with only the given parts. Other settings are `module`'s."""
    for name in (*(parameters or ()), *(children or ())):
        if not hasattr(module, name):
            raise other_formula(f"it has no {name}")
    absent = {name: None for name, value in parameters_of(module).items() if value is None}
    small = bare(upstream_class(module), {**(parameters or {}), **absent})
    for name, value in vars(module).items():
        if name not in vars(small) and name not in _ADDED_BY_OTHERS and name not in parameters_of(small):
            vars(small)[name] = value
    children_of(small).update(children or {})
    vars(small).update(settings)
    return small


def fingerprint(module: nn.Module) -> tuple[Any, ...]:
    """A cache key for probes. It is equal for modules that differ at most in the values of their weights."""
    return tuple(
        (
            path,
            type(part),
            *((name, _setting(value)) for name, value in vars(part).items() if name not in (CHILDREN, KEPT)),
        )
        for path, part in module.named_modules()
    )


def _setting(value: Any) -> tuple[Any, ...]:
    """A hashable key for a setting: a plain value's contents, and any other object's identity."""
    if isinstance(value, nn.Parameter):
        return type(value), value.shape, value.dtype, value.requires_grad
    if type(value) in (dict, OrderedDict):
        return type(value), *((name, _setting(item)) for name, item in value.items())
    if type(value) in (tuple, list, set):
        return type(value), *map(_setting, value)
    return type(value), value if type(value) in (bool, int, float, str) else id(value)


def agree(expected: Sequence[Tensor | None], actual: Sequence[Tensor | None], tolerance: float = 0.0) -> bool:
    """Whether two runs gave the same tensors, each within the larger of the two tolerances."""
    if [getattr(x, "shape", None) for x in expected] != [getattr(x, "shape", None) for x in actual]:
        return False
    sizes, gaps, tolerance = [], [], max(tolerance, TOLERANCE)
    for want, got in zip(expected, actual, strict=True):
        if want is not None and got is not None:
            want, got = (x.detach().float().nan_to_num(0, 0, 0) for x in (want, got))
            sizes.append(float(want.norm()))
            gaps.append(float((got - want).norm()))
    # A gradient that cancels to nearly nothing is all rounding.
    floor = statistics.median(sizes) * tolerance
    return all(gap <= tolerance * max(size, floor) for gap, size in zip(gaps, sizes, strict=True))


def compare(upstream: Callable[[], Any], ours: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> None:
    """Raise unless the two calls agree in their outputs, and in their gradients for `leaves`."""
    expected, actual = tree_leaves(upstream()), tree_leaves(ours())
    if [(y.shape, y.dtype) for y in expected] != [(y.shape, y.dtype) for y in actual]:
        raise Unsupported(Code.FORMULA, "its output has another shape or dtype than the kernel's")
    if not leaves:
        return
    weights = [noise(*y.shape) for y in expected]
    for outputs in (expected, actual):
        total = torch.stack([(y * weight).sum() for y, weight in zip(outputs, weights, strict=True)]).sum()
        outputs += torch.autograd.grad(total, leaves, materialize_grads=True)
    for position, (want, got) in enumerate(zip(expected, actual, strict=True)):
        # Row by row, or the large rows would hide the small ones.
        want, got = (y.flatten(2) if y.ndim > 2 else y.flatten() for y in (want, got))
        if not ((got - want).norm(dim=-1) <= TOLERANCE * want.norm(dim=-1) + 1e-12).all():
            part = "output" if position < len(weights) else "gradient"
            raise Unsupported(
                Code.FORMULA, f"it computes another formula than the kernel (the {part} differs)"
            )


def compare_forwards(small: nn.Module, upstream: Forward, ours: Forward, *args: Any, **kwargs: Any) -> None:
    """`compare` two forwards on a small copy: by value in float32, and otherwise by dtype alone."""
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
    leaves = [*(x.requires_grad_() for x in inputs), *small.parameters()]
    exact = all(x.dtype == torch.float32 for x in leaves)
    compare(
        lambda: upstream(small, *args, **kwargs),
        lambda: ours(small, *args, **kwargs),
        leaves if exact else (),
    )


def compare_swap(small: nn.Module, upstream: Forward, swap: Swap, *args: Any, **kwargs: Any) -> None:
    """`compare_forwards`, for a forward that runs `swap` alone."""
    compare_forwards(small, upstream, forward_with(swap), *args, **kwargs)
