"""The swap for RoPE. Upstream's attention keeps running, and only its helper is rebound."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.obstacles import tensor_obstacle
from ...graft.probe import WIDTH, compare, noise
from ...graft.rebind import helper_of, rebind
from ...graft.records import announcing, note_fallback
from ...kernels import rope
from ...kernels.runtime.device import autocast_dtype
from ...patching.table import Forward, Swap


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
            reason = table_obstacle(cos, sin, more) or tensor_obstacle(q, k)
            if reason is not None:
                note_fallback(None, reason, switch=self.switch)
                return original(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, **more)
            return self.rotate(q, k, cos, sin, unsqueeze_dim)

        return rotate

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> Any:
        # Attention would cast a wider result back to the autocast dtype.
        dtype = q.dtype if q.dtype == autocast_dtype(q) else torch.promote_types(q.dtype, cos.dtype)
        return rope(q, k, cos, sin, heads_dim=heads_dim, output_dtype=dtype)

    def probe_inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to rotate, and the tables."""
        rotary = WIDTH // 2 if self.partial else WIDTH
        return [noise(2, 4, 3, WIDTH), noise(2, 2, 3, WIDTH)], [noise(2, 3, rotary), noise(2, 3, rotary)]

    def build(self, upstream: Forward) -> Forward:
        return announcing(
            rebind(upstream, {self.helper: self.replacement(helper_of(upstream, self.helper))})[0]
        )

    def probe(self, module: nn.Module, upstream: Forward) -> None:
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
            reason = table_obstacle(cos, sin, more) or tensor_obstacle(x)
            if reason is not None:
                note_fallback(None, reason, switch=self.switch)
                return original(x, cos, sin, unsqueeze_dim=unsqueeze_dim, **more)
            if self.per_pair:
                cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
            start = x.shape[-1] - cos.shape[-1]
            return rope(x, None, cos, sin, interleaved=True, start=start, heads_dim=unsqueeze_dim)[0]

        return rotate

    def probe_inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        return [noise(2, 4, 3, WIDTH)], [noise(2, 3, WIDTH // 4), noise(2, 3, WIDTH // 4)]


def table_obstacle(cos: Tensor, sin: Tensor, more: dict[str, Any]) -> str | None:
    if more:
        return f"RoPE was given the unknown argument {next(iter(more))}"
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return "the rotary frequencies are being trained"
    return tensor_obstacle(cos, sin)
