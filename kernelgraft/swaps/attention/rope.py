"""The swap for RoPE. Upstream's attention keeps running, and only its helper is rebound."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ...graft.probe import WIDTH, compare, noise, twin_of
from ...graft.rebind import helper_of, names_in, rebind
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...graft.swap import Forward, Swap
from ...kernels import rope
from ...kernels.runtime.device import autocast_dtype

NOTHING_ROTATED = "it rotates nothing"


@dataclass(frozen=True)
class RopeSwap(Swap):
    """For a helper of the form `apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1)`."""

    switch = "rope"
    kernel = "rope"

    helper: str = "apply_rotary_pos_emb"
    partial: bool = False

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def rotate(
            q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, **more: Any
        ) -> Any:
            obstacle = _obstacle((q, k), cos, sin, more)
            if obstacle is not None:
                note_fallback(self.kernel, obstacle)
                return original(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, **more)
            return self.rotate(q, k, *_for_each_token(q, cos, sin, unsqueeze_dim), unsqueeze_dim)

        return rotate

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> Any:
        # Attention would cast a wider result back to the autocast dtype.
        dtype = q.dtype if q.dtype == autocast_dtype(q) else torch.promote_types(q.dtype, cos.dtype)
        return rope(q, k, cos, sin, heads_dim=heads_dim, output_dtype=dtype)

    def probe_inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to rotate, and the tables."""
        rotary = WIDTH // 2 if self.partial else WIDTH
        return [noise(2, 4, 3, WIDTH), noise(2, 2, 3, WIDTH)], [noise(2, 3, rotary), noise(2, 3, rotary)]

    def rebound(self, forward: Forward) -> Forward:
        return rebind(forward, {self.helper: self.replacement(helper_of(forward, self.helper))})[0]

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        settings = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
        if settings.get("partial_rotary_factor") == 0:
            raise Obstacle(NOTHING_ROTATED, Alarm.NONE)
        original = helper_of(upstream, self.helper)
        ours = self.replacement(original)
        rotated, tables = self.probe_inputs()
        leaves = [x.requires_grad_() for x in rotated]
        compare(lambda: original(*rotated, *tables), lambda: ours(*rotated, *tables), leaves)


@dataclass(frozen=True)
class DeinterleavingRopeSwap(RopeSwap):
    """For a helper that reads interleaved pairs and writes halves. Older releases have the usual one."""

    helper: str = "apply_rotary_pos_emb_interleave"

    def variants(self) -> tuple[Swap, ...]:
        return self, RopeSwap()

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> Any:
        q, k = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (q, k))
        cos, sin = (table[..., : table.shape[-1] // 2].tile(2) for table in (cos, sin))
        return super().rotate(q, k, cos, sin, heads_dim)


@dataclass(frozen=True)
class TrailingRopeSwap(RopeSwap):
    """For a helper `(x, cos, sin, unsqueeze_dim=1)` that rotates interleaved pairs at a head's end."""

    # Whether the tables hold one value for each pair, or for each element. The probe finds out.
    per_pair: bool = False

    def variants(self) -> tuple[Swap, ...]:
        return self, dataclasses.replace(self, per_pair=not self.per_pair)

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def rotate(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, **more: Any) -> Tensor:
            obstacle = _obstacle((x,), cos, sin, more)
            if obstacle is not None:
                note_fallback(self.kernel, obstacle)
                return original(x, cos, sin, unsqueeze_dim=unsqueeze_dim, **more)
            cos, sin = _for_each_token(x, cos, sin, unsqueeze_dim)
            if self.per_pair:
                cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
            start = x.shape[-1] - cos.shape[-1]
            return rope(x, None, cos, sin, interleaved=True, start=start, heads_dim=unsqueeze_dim)[0]

        return rotate

    def probe_inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        return [noise(2, 4, 3, WIDTH)], [noise(2, 3, WIDTH // 4), noise(2, 3, WIDTH // 4)]


def _obstacle(rotated: tuple[Tensor, ...], cos: Tensor, sin: Tensor, more: dict[str, Any]) -> Obstacle | None:
    if more:
        return Obstacle(f"RoPE was given the unknown argument {next(iter(more))}")
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return Obstacle("the rotary frequencies are being trained")
    if cos.shape[-1] == 0:
        return Obstacle(NOTHING_ROTATED, Alarm.NONE)
    return tensor_obstacle(cos, sin, *rotated)


def _for_each_token(x: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> tuple[Tensor, Tensor]:
    """Upstream broadcasts the tables of a single position."""
    if cos.ndim != 3 or cos.shape[1] != 1 or x.ndim != 4:
        return cos, sin
    tokens = x.shape[2 if heads_dim == 1 else 1]
    return (cos, sin) if tokens == 1 else (cos.expand(-1, tokens, -1), sin.expand(-1, tokens, -1))


class _Reached(Exception):
    """Ends a forward at a RoPE helper, whose name it holds."""


def _stop_at(name: str, *args: Any, **kwargs: Any) -> None:
    raise _Reached(name)


def _shape_only(outputs: int, x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def check_helper_is_reached(attention: nn.Module, upstream: Forward, helper: str) -> None:
    """Raise if this module's settings send its forward to another RoPE helper, or past all of them.

    The forward runs on shapes alone. Where that fails, the helper is taken to be called.
    """
    linears: dict[str, Any] = {
        name: child for name, child in attention.named_children() if hasattr(child, "out_features")
    }
    twin = twin_of(attention, children={name: nn.Identity() for name, _ in attention.named_children()})
    calls = {name: functools.partial(_shape_only, child.out_features) for name, child in linears.items()}
    found = inspect.unwrap(upstream)
    names = [name for name in names_in(found.__code__) & found.__globals__.keys() if "rotary" in name]
    stopping = rebind(upstream, {name: functools.partial(_stop_at, name) for name in names})[0]
    x = torch.empty(1, 4, WIDTH, device="meta")
    try:
        stopping(StandIn(twin, **calls), x, position_embeddings=(x, x), attention_mask=None)
    except _Reached as reached:
        if reached.args != (helper,):
            raise Obstacle(
                f"its config makes it call {reached}, for which we have no kernel", Alarm.NONE
            ) from None
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return
    else:
        raise Obstacle(NOTHING_ROTATED, Alarm.NONE)
