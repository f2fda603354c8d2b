"""The swaps for architectures that users add. The probes find out which form each class has."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..graft.probe import compare
from ..graft.rebind import helper_of
from ..graft.swap import Forward, Swap
from ..kernels import rope
from ..patching.table import Rule
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap, check_helper_is_reached
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mlp import ReLUSquaredSwap, SwiGLUMLPSwap
from ..swaps.norm import RMSNormSwap

FAMILY = "added"


@dataclass(frozen=True)
class AnyRMSNormSwap(RMSNormSwap):
    def variants(self) -> tuple[Swap, ...]:
        return *RMSNormSwap().variants(), *RMSNormSwap(zero_centered=True).variants()


@dataclass(frozen=True)
class AnyRopeSwap(RopeSwap):
    # Whether float32 tables leave 16-bit queries as they are, or widen them.
    keeps_dtype: bool = False

    def variants(self) -> tuple[Swap, ...]:
        return self, dataclasses.replace(self, keeps_dtype=True)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> Any:
        if self.keeps_dtype:
            return rope(q, k, cos, sin, heads_dim=heads_dim)
        return super().rotate(q, k, cos, sin, heads_dim)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        super().probe(module, upstream)
        original = helper_of(upstream, self.helper)
        (q, k), tables = self.probe_inputs()
        mixed = q.bfloat16(), k.bfloat16(), *tables
        compare(lambda: original(*mixed), lambda: self.replacement(original)(*mixed))
        # A helper that cannot take shorter tables is never given any. One that can must agree on them too.
        with contextlib.suppress(RuntimeError):
            RopeSwap(partial=True).probe(module, upstream)
        check_helper_is_reached(module, upstream, self.helper)


KINDS: dict[str, tuple[Swap, ...]] = {
    "rms_norm": (AnyRMSNormSwap(),),
    "swiglu_mlp": (SwiGLUMLPSwap(),),
    "relu_squared": (ReLUSquaredSwap(),),
    "attention": (AnyRopeSwap(), ProjectionsSwap()),
    "experts": (ExpertsSwap(),),
    "causal_lm": (FusedLossSwap(),),
}


def rules_of(classes: Mapping[str, Sequence[str]]) -> tuple[Rule, ...]:
    return tuple(
        Rule(name, swap) for kind, names in classes.items() for name in names for swap in KINDS[kind]
    )
