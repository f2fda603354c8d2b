"""Run what follows a layer's token mixer in tiles of tokens: its MLP or experts, norms and mHC sites.

The layer's forward runs once up to the mixer, and then on each tile, with a stand-in that returns that tile
of the mixer's output. Each tile is checkpointed, and gets its inputs from the checkpoint around the layer. So
the backward pass recomputes the mixer once, and each tile just before its gradients: no matmul is added.
Autograd sums the tiles' gradients before a parameter's hooks see them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...graft.fallbacks import Code, quiet
from ...graft.libraries import transformers
from ...graft.proxy import Proxy, shadowed
from ...graft.swap import Forward
from ...kernels.runtime.device import may_synchronize
from ...kernels.runtime.torch_private import leave_checkpoints, saved_tensor_hooks
from ...swaps.attention.head_groups import in_head_groups

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Tiles(NamedTuple):
    size: int
    # The name of the layer's child that mixes tokens, if it has one.
    mixer: str | None


class _ThreadState(threading.local):
    tiles = True


_thread = _ThreadState()


def are_tiles_allowed() -> bool:
    return _thread.tiles


def without_tiles() -> contextlib.AbstractContextManager[None]:
    """For `verify`, which must see a router's choices for the whole batch."""
    return shadowed(_thread, "tiles", False)


class _Mixed(Exception):
    """Ends a layer's forward, once its mixer has run."""


def checkpointed(function: Forward, *inputs: Tensor) -> Any:
    # A capture cannot read the random state, so a replay puts it back itself.
    keeps_draws = may_synchronize(inputs[0])
    try:
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=keeps_draws)
    except BaseException as error:
        leave_checkpoints(error)
        raise


def _with_mixer(layer: nn.Module, name: str | None, call: Forward) -> contextlib.AbstractContextManager[None]:
    return (
        contextlib.nullcontext() if name is None else shadowed(layer, name, Proxy(getattr(layer, name), call))
    )


def _mixer_output(layer: nn.Module, name: str, run: Callable[[], Any]) -> Any:
    mixer, outputs = getattr(layer, name), []

    def mix(*args: Any, **kwargs: Any) -> None:
        outputs.append(mixer(*args, **kwargs))
        raise _Mixed

    with _with_mixer(layer, name, mix), contextlib.suppress(_Mixed):
        run()
    return outputs.pop() if outputs else None


def _first_and_others(output: Any) -> tuple[Any, tuple[Any, ...] | None]:
    return (output[0], output[1:]) if type(output) is tuple else (output, None)


def _join(first: Tensor, others: tuple[Any, ...] | None) -> Any:
    return first if others is None else (first, *others)


def _in_tiles(x: Any, shape: torch.Size, size: int) -> list[Any]:
    """Its tiles if it has a value for each token, and otherwise itself for each tile."""
    if isinstance(x, Tensor) and x.shape[:2] == shape:
        return list(x.reshape(1, shape.numel(), *x.shape[2:]).split(size, 1))
    return [x] * -(-shape.numel() // size)


def _whole(tiles: list[Tensor], shape: torch.Size) -> Tensor:
    """Routers' logits have one dimension for all tokens."""
    return torch.cat(tiles) if tiles[0].ndim == 2 else torch.cat(tiles, 1).view(*shape, *tiles[0].shape[2:])


def _from_the_layers_checkpoint(inputs: list[Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks for checkpoints that save `inputs`, in order. A recomputation of the layer stops in here."""
    outer = saved_tensor_hooks()
    assert outer is not None
    getters = [functools.partial(outer.unpack, outer.pack(x)) for x in inputs]
    # Older releases of PyTorch save an empty tensor too.
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: getters.pop(0) if x.numel() else x.detach, lambda get: get()
    )


def run_in_tiles(
    layer: nn.Module, forward: Forward, tiles: Tiles, as_at_first: Context, around_mixer: Context,
    hidden: Tensor, /, *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """Call it inside a checkpoint. Raises `Unsupported` if the layer does not work as described above."""
    shape, inputs, extras = hidden.shape[:2], [hidden], None
    unfit = functools.partial(quiet, Code.MODULE, f"its {type(layer).__name__} cannot run in tiles")
    if tiles.mixer is not None:
        with around_mixer(), in_head_groups():
            whole = functools.partial(forward, hidden, *args, **kwargs)
            mixed, extras = _first_and_others(_mixer_output(layer, tiles.mixer, whole))
        if not isinstance(mixed, Tensor) or mixed.shape[:2] != shape:
            raise unfit()
        inputs.append(mixed)
        # Attention's weights would stay until the backward pass. Indices may be meant for the next layer.
        extras = extras and tuple(None if torch.is_tensor(x) and x.is_floating_point() else x for x in extras)
    split = functools.partial(_in_tiles, shape=shape, size=tiles.size)
    positional, named = list(map(split, args)), {name: split(x) for name, x in kwargs.items()}

    def run_tile(index: int, x: Tensor, *of_mixer: Tensor) -> tuple[Any, dict[str, list[Tensor]]]:
        waiting = list(of_mixer)

        def stand_in(*_: Any, **__: Any) -> Any:
            if not waiting:
                raise unfit()
            return _join(waiting.pop(), extras)

        own = {name: values[index] for name, values in named.items()}
        with (
            as_at_first(),
            _with_mixer(layer, tiles.mixer, stand_in),
            transformers.recording_apart() as recorded,
        ):
            return forward(x, *(values[index] for values in positional), **own), recorded

    by_tile = list(zip(*map(split, inputs), strict=True))
    with _from_the_layers_checkpoint([x for tile in by_tile for x in tile]):
        results = [checkpointed(functools.partial(run_tile, i), *tile) for i, tile in enumerate(by_tile)]
    firsts, others = zip(*(_first_and_others(output) for output, _ in results), strict=True)
    if any(torch.is_tensor(x) and all(x is not y for y in extras or ()) for x in others[0] or ()):
        raise unfit()
    for name, values in transformers.recorded().items():
        values += [_whole(list(each), shape) for each in zip(*(r[name] for _, r in results), strict=True)]
    return _join(_whole(list(firsts), shape), others[0])
