"""What a benchmark case is."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

OURS = "kernelgraft"
# Rows that are context, not competition.
MATMULS = "bare matmuls"
RESIDUALS = "plain residuals"

Step = Callable[..., object]

# Inputs are rotated until they are several times the size of any GPU's cache.
ROTATED_BYTES = 256 * 2**20


class Case(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def contenders(self) -> Any: ...
    @property
    def by_wall_time(self) -> bool: ...

    def floor_ms(self, copy_rate: float, matmul_rate: float) -> float | None: ...

    def prepared(self, contender: str, *, rehearsal: bool = False) -> contextlib.AbstractContextManager[Step]:
        """One forward and backward pass. A rehearsal compiles the same kernels in less memory."""
        ...


@dataclass(frozen=True)
class OpCase:
    name: str
    inputs: Callable[[], tuple[Any, ...]]
    contenders: dict[str, Callable[..., Any]] = field(repr=False)
    fewest_bytes: int = 0
    flops: int = 0
    by_wall_time: bool = False
    # For a case in a plot against size: the plot's name, and the case's rows or tokens.
    point: tuple[str, int] | None = None
    # For a contender that takes the same problem in another form.
    inputs_of: dict[str, Callable[[], tuple[Any, ...]]] = field(default_factory=dict, repr=False)

    def floor_ms(self, copy_rate: float, matmul_rate: float) -> float:
        return 1e3 * max(self.fewest_bytes / copy_rate, self.flops / matmul_rate)

    @contextlib.contextmanager
    def prepared(self, contender: str, *, rehearsal: bool = False) -> Iterator[Step]:
        function, inputs = self.contenders[contender], self.inputs_of.get(contender, self.inputs)
        sets = [inputs()]
        size = sum(x.nbytes for x in tree_leaves(sets[0]) if isinstance(x, Tensor))
        sets += [inputs() for _ in range(0 if rehearsal else min(ROTATED_BYTES // size, 7))]
        incoming = [
            torch.randn_like(y) if y.ndim else torch.ones_like(y) for y in _differentiable(function(*sets[0]))
        ]

        def step(between: Callable[[], object] = lambda: None) -> object:
            sets.append(sets.pop(0))
            outputs = _differentiable(function(*sets[0]))
            between()
            return torch.autograd.grad(outputs, _differentiable(sets[0]), incoming) if outputs else None

        yield step


def against_size(plot: str, make: Callable[[int], OpCase], *sizes: int) -> list[OpCase]:
    return [replace(make(size), point=(plot, size)) for size in sizes]


def host_time(case: OpCase) -> OpCase:
    """For an input so small that the wall time is all Python's and the launches'."""
    contenders = {name: case.contenders[name] for name in (OURS, "eager", "Liger")}
    return replace(case, name=f"host time, {case.name}", contenders=contenders, by_wall_time=True)


def _differentiable(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.requires_grad]


def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16, grad: bool = True) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale).requires_grad_(grad)


def peer(path: str) -> Callable[..., Any]:
    """A peer's function, imported when first called, so that a missing peer costs only its own cells."""
    module, name = path.rsplit(".", 1)
    resolve = functools.cache(lambda: getattr(importlib.import_module(module), name))
    return lambda *args, **kwargs: resolve()(*args, **kwargs)


def liger(name: str) -> Callable[..., Any]:
    return peer(f"liger_kernel.transformers.functional.liger_{name}")


def beside_eager(
    ours: Callable[..., Any], eager: Callable[..., Any], others: dict[str, Callable[..., Any]]
) -> dict[str, Callable[..., Any]]:
    compiled = functools.cache(lambda: torch.compile(eager, dynamic=False))
    return {OURS: ours, "eager": eager, "compile": lambda *args: compiled()(*args), **others}
