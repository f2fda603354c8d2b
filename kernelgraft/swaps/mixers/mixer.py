"""The base of the mixers' swaps. A mixer's forward and cache handling stay, and its helpers are rebound."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.probe import WIDTH, bare, compare_forwards, noise
from ...graft.rebind import helper_of, rebind
from ...graft.recognition import forward_with
from ...graft.swap import Forward, KernelSwap, Part, Recognition, Swap
from ...kernels.ops.conv.api import MAX_TAPS
from ..packed_batch import BATCH, PackedBatch, TokenMixerSwap
from .baseline import SeparateDocumentsSwap
from .conv import KERNEL
from .copies import without_needless_copies
from .documents import STARTS, by_name, document_starts

PROBE_TAPS = 3


def with_starts(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run the forward with a keyword that tells its helpers where the documents begin."""
    x, named = by_name(args, kwargs)
    batch = kwargs.pop(BATCH, None)
    if batch is not None and batch.indices is not None:
        # The batch is packed, but the other arguments still describe the padded one, for attention.
        args = args[:2]
        kwargs["attention_mask"] = None
    if batch is not None and batch.is_real is not None:
        kwargs.pop("hidden_states", None)
        args = x * batch.is_real.to(x.device)[..., None], *args[1:]
    kwargs[STARTS] = document_starts(x, named)
    return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class MixerSwap(TokenMixerSwap, KernelSwap, abc.ABC):
    switch = "linear_attention"
    kernel = KERNEL
    is_recurrent = True
    own_keywords: ClassVar[tuple[str, ...]] = (BATCH,)
    # By upstream's names. Each takes upstream's arguments.
    helpers: ClassVar[Mapping[str, Forward]]
    # The attribute that holds the size of a key or a state, and the most that the kernels take.
    size_limit: ClassVar[tuple[str, int]]

    @abc.abstractmethod
    def small_copy(self, module: Any) -> nn.Module: ...

    def baseline(self) -> Swap:
        return SeparateDocumentsSwap(tuple(self.helpers))

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        for name in self.helpers:
            code.add(helper_of(upstream, name), given_keywords=True)
        code.add(upstream)
        code.bind(F, "silu")

    def rebound(self, forward: Forward) -> Forward:
        return rebind(forward, {**self.helpers, **without_needless_copies(forward)})

    def recognise(self, module: Any, found: Recognition) -> Part:
        activation = found.reader.attribute(module, "activation")
        if activation not in ("silu", "swish"):
            raise Unsupported(Code.MODULE, f"its activation is {activation}, not SiLU")
        for name, limit in (("conv_kernel_size", MAX_TAPS), self.size_limit):
            if getattr(module, name) > limit:
                raise Unsupported(Code.SIZE, f"its {name} is above {limit}")
        return with_starts

    def probe(self, module: Any, upstream: Forward) -> None:
        forwards = forward_with(self.baseline()), forward_with(self)
        packed: dict[str, Any] = {BATCH: PackedBatch(starts=torch.arange(8)[None] % 4 == 0)}
        x, mask = noise(1, 8, WIDTH), torch.tensor([[1] * 7 + [0]])
        compare_forwards(self.small_copy(module), *forwards, x, attention_mask=mask, **packed)


def small_filters(channels: int, bias: bool = False) -> nn.Module:
    parameters = {"weight": noise(channels, 1, PROBE_TAPS), "bias": noise(channels) if bias else None}
    filters = bare(nn.Conv1d, parameters)
    vars(filters).update(stride=1, padding=PROBE_TAPS - 1, dilation=1, groups=channels, padding_mode="zeros")
    return filters


class ProbeNorm(nn.Module):
    # Mamba-2 reads these, to offer them to another package's fused kernel.
    weight, variance_epsilon = None, 0.0

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate
