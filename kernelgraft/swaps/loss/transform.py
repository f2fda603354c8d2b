"""What a forward does to its head's output, as far as the fused loss can follow."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.ops.loss.reference import Options

_TIMES = ("mul", "multiply", "__mul__", "__rmul__")
_OVER = ("div", "divide", "true_divide", "__truediv__")


def chunk_size(trains_head: bool) -> int:
    """The rows of logits that the fused loss holds. Each chunk adds to a trained head's whole gradient."""
    return Options().chunk_size if trains_head else 1024


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _leading_entries(index: Any) -> int | None:
    """n, if `index` is `[..., :n]`."""
    if not (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis):
        return None
    part = index[1]
    plain = isinstance(part, slice) and part.start is None and part.step is None
    return part.stop if plain and isinstance(part.stop, int) and part.stop > 0 else None


class Transform(NamedTuple):
    """softcap · tanh(scale · z / softcap), or scale · z without a cap, for the head's first `entries`."""

    scale: float = 1.0
    softcap: float | None = None
    entries: int | None = None

    def times(self, factor: float) -> "Transform":
        scale = self.scale * factor
        # Dividing by a cap and multiplying again should leave no scale for the kernel to apply.
        scale = 1.0 if abs(scale - 1) < 1e-12 else scale
        return Transform(scale, None if self.softcap is None else self.softcap * factor, self.entries)

    def then(self, method: str, args: tuple[Any, ...]) -> "Transform | None":
        """The transform after this method of a tensor, if there is one."""
        if method == "tanh" and not args and self.softcap is None:
            return Transform(self.scale, 1.0, self.entries)
        if len(args) != 1:
            return None
        if method in _TIMES + _OVER and _is_factor(args[0]):
            return self.times(args[0] if method in _TIMES else 1 / args[0])
        entries = _leading_entries(args[0]) if method == "__getitem__" else None
        if entries is None:
            return None
        return Transform(self.scale, self.softcap, self.width(entries))

    def options(self, weight: Tensor) -> dict[str, Any]:
        """The keywords of the fused loss, for a head with this weight."""
        return {
            "logit_scale": self.scale,
            "softcap": self.softcap,
            "chunk_size": chunk_size(weight.requires_grad),
        }

    def width(self, vocabulary: int) -> int:
        return min(vocabulary, self.entries or vocabulary)

    def rows_of(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.entries is None:
            return weight, bias
        return weight[: self.entries], None if bias is None else bias[: self.entries]

    def of(self, z: Tensor) -> Tensor:
        z = z if self.entries is None else z[..., : self.entries].contiguous()
        if self.softcap is not None:
            return torch.tanh(z * (self.scale / self.softcap)) * self.softcap
        return z if self.scale == 1 else z * self.scale
