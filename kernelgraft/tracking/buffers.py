"""The memory behind tracked tensors: its values, which of them are placeholders, and how to compute those.

All views of a tensor share one buffer, so a change in place reaches them all. The flags are on the host, one
for each run of `width` elements, so following a view or a token-wise op costs no launch and no host sync.
"""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.runtime.torch_private import tree_leaves, tree_map_only, without_any_autocast
from .snapshot import Snapshot

# Where a tensor would need more flags than this, all of its elements count as unknown.
MOST_FLAGS = 2**22


class Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    @classmethod
    def of(cls, x: Tensor) -> "Geometry":
        return cls(x.shape, x.stride(), int(x.storage_offset()))

    def in_runs(self, width: int) -> "Geometry | None":
        """The same view of a tensor with one element for each run. A dimension inside a run gets size one."""
        inner = [
            size == 1 or stride % width != 0 or stride == 0 for size, stride in zip(*self[:2], strict=True)
        ]
        dims = list(zip(self.shape, self.strides, inner, strict=True))
        if (
            self.offset % width + sum((size - 1) * stride for size, stride, is_inner in dims if is_inner)
            >= width
        ):
            return None
        return Geometry(
            [1 if is_inner else size for size, _, is_inner in dims],
            [0 if is_inner else stride // width for _, stride, is_inner in dims],
            self.offset // width,
        )


def storage_of(x: Tensor) -> Tensor:
    """All of the memory of `x`, as one dimension."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


class Buffer:
    def __init__(self, values: Tensor) -> None:
        self.values, self.dtype, self.device = values, values.dtype, values.device
        # True for each run of `width` elements that holds placeholders. None once all values are exact.
        self.unknown: Tensor | None = None
        self.width = 1
        self.recipe: Recipe | None = None
        self.output = 0
        # Whether a view of it has been seen in autograd's graph.
        self.has_graph = False

    def with_values(self, values: Tensor) -> "Buffer":
        """For one of an exact buffer's views, which moves to other memory."""
        moved = copy.copy(self)
        moved.values, moved.dtype, moved.device = values, values.dtype, values.device
        return moved

    def wait_for(self, recipe: "Recipe", output: int = 0) -> None:
        """Take the exact values from this output of `recipe`, if they are ever needed."""
        self.recipe, self.output = recipe, output
        recipe.results.append(weakref.ref(self))

    def view(self, geometry: Geometry) -> Tensor:
        """The values, with their placeholders."""
        return self.values.as_strided(*geometry)

    def flags(self, geometry: Geometry) -> Tensor | None:
        """Which elements of a view are unknown, in a shape that broadcasts to it. None if none is."""
        if self.unknown is None or 0 in geometry.shape:
            return None
        runs = geometry.in_runs(self.width)
        if runs is not None:
            flags = self.unknown.as_strided(*runs)
        elif len(self.values) <= MOST_FLAGS:
            flags = self.unknown.repeat_interleave(self.width).as_strided(*geometry)
        else:
            flags = self.unknown.new_ones([1] * len(geometry.shape))
        return flags if flags.any() else None

    def start_flags(self, geometry: Geometry, flags: Tensor) -> None:
        """For a new tensor, which fills the buffer."""
        self.width = 1
        for stride, size, varies in sorted(zip(geometry.strides, geometry.shape, flags.shape, strict=True)):
            if size > 1 and (varies > 1 or stride != self.width):
                break
            self.width *= size
        if len(self.values) > MOST_FLAGS * self.width:
            self.width = len(self.values)
        self.unknown = flags.new_zeros(-(-len(self.values) // self.width))
        self.set_flags(geometry, flags)

    def set_flags(self, geometry: Geometry, flags: Tensor | None) -> None:
        """After a view has been written. A run that was written in part keeps its flag."""
        assert self.unknown is not None
        runs = geometry.in_runs(self.width)
        if runs is None:
            self.unknown |= flags is not None
            return
        own = self.unknown.as_strided(*runs)
        inner = [dim for dim, size in enumerate(own.shape) if size == 1]
        # A copy, since `flags` may be a view of these.
        new = False if flags is None else flags.any(inner, keepdim=True).clone()
        if math.prod(geometry.shape) == own.numel() * self.width:
            own.zero_()
        own |= new
        if not self.unknown.any():
            self.unknown = self.recipe = None

    def fill(self, values: Tensor) -> None:
        with torch.inference_mode(self.values.is_inference()):
            # Autograd may have saved the placeholders, and must not take this for a change.
            self.values.data.copy_(values)
        self.unknown = self.recipe = None

    def make_exact(self) -> None:
        """Compute the unknown elements, here and in every live buffer that they derive from."""
        if self.recipe is not None:
            with torch.no_grad(), without_any_autocast():
                self.recipe.run()


@dataclass(eq=False)
class Operand:
    """A tracked tensor as an op found it. It holds no values."""

    recipe: "Recipe"
    output: int
    geometry: Geometry


class Recipe:
    """An op and its operands, from which the exact values of its results can be computed later.

    `compute` takes the operands' exact values, and returns the whole storage of each result.
    """

    def __init__(self, compute: Callable[..., Sequence[Tensor]], operands: Any = ()) -> None:
        self.compute = compute
        self.operands = tree_map_only(Tensor, Snapshot, operands)
        self.results: list[weakref.ref[Buffer]] = []

    def run(self) -> None:
        """Run it after the recipes of its operands, and fill each buffer that waits for one of them."""
        done: dict[Recipe, Sequence[Tensor]] = {}

        def exact(x: Operand | Snapshot) -> Tensor:
            return x.get() if isinstance(x, Snapshot) else done[x.recipe][x.output].as_strided(*x.geometry)

        waiting = [self]
        while waiting:
            recipe = waiting[-1]
            earlier = [x.recipe for x in tree_leaves(recipe.operands) if isinstance(x, Operand)]
            if missing := [each for each in earlier if each not in done]:
                waiting += missing
            elif waiting.pop() not in done:
                done[recipe] = recipe.compute(*tree_map_only((Operand, Snapshot), exact, recipe.operands))
                for buffer in (held() for held in recipe.results):
                    # One that was changed in place since has a later recipe.
                    if buffer is not None and buffer.recipe is recipe:
                        buffer.fill(done[recipe][buffer.output])
