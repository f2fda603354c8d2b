"""A norm notes how its output was made, so that the projections after it need not save that output."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...graft.obstacles import hooks_of
from ...kernels.ops.linear.group import Recipe
from ...kernels.runtime.launch import saved_tensors_are_hooked

# Below this, a step waits for the host, and another launch costs more than the memory is worth.
MIN_BYTES = 2**23

_recipes: Any = WeakIdKeyDictionary()


def _versions(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None]


def with_recipe(norm: nn.Module, op: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
    """`op(*inputs, **options)`, where `op` gives the same bits every time."""
    y = op(*inputs, **options)
    if torch.compiler.is_compiling() or not y.requires_grad or y.nbytes < MIN_BYTES:
        return y
    # A norm that is sharded on its own has no weight by then. Under checkpointing, nothing is kept anyway.
    if not hooks_of(norm) and not saved_tensors_are_hooked():
        _recipes[y] = Recipe(functools.partial(op, **options), inputs), _versions((y, *inputs))
    return y


def recipe_for(y: Tensor) -> Recipe | None:
    recipe, versions = _recipes.get(y, (None, None))
    return recipe if recipe is not None and versions == _versions((y, *recipe.inputs)) else None
