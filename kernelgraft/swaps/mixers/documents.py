"""Where the documents of a packed batch begin. The model knows the positions; a mixer does not."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import graft_of
from ...graft.code import Code
from ...graft.obstacles import Alarm, Obstacle
from ...graft.probe import WIDTH, noise, twin_of
from ...graft.recognition import Recognition, forward_with
from ...graft.stand_in import StandIn
from ...graft.swap import Forward, Swap
from ...kernels.runtime.torch_private import children_of
from ..children import has_own_forward

POSITIONS = "_kernelgraft_positions"
BOUNDARIES = ("cu_seq_lens_q", "seq_idx", POSITIONS)
MIXER = "linear_attn"


def _restarts(positions: Tensor) -> Tensor:
    """True where the positions, [batch, tokens] or [axes, batch, tokens], do not move on.

    An image's tokens share their time and count up its rows and columns, so the axes compare as digits do.
    """
    axes = positions if positions.ndim == 3 else positions[None]
    steps = axes.diff()
    moved = steps[-1]
    for axis in reversed(range(len(steps) - 1)):
        moved = torch.where(steps[axis] != 0, steps[axis], moved)
    # A first token at a later position goes on from a cache.
    return torch.cat(((axes[..., :1] == 0).all(0), moved <= 0), -1)


def document_starts(x: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """For `x` of shape [batch, tokens, ...]: True at each document's first token, if anything tells."""
    batch, tokens = x.shape[:2]
    lengths, documents, positions = (arguments.get(name) for name in BOUNDARIES)
    if tokens == 1:
        return None
    if lengths is not None and batch == 1:
        starts = x.new_zeros(tokens + 1, dtype=torch.bool)
        return starts.index_fill_(0, lengths[1:].to(x.device, torch.int64), True)[None, :tokens]
    if documents is not None:
        return F.pad(documents.diff() != 0, (1, 0)).to(x.device)
    if positions is None:
        return None
    starts, mask = _restarts(positions.to(x.device)), arguments.get("attention_mask")
    # Padding often has one position throughout.
    return starts.expand(batch, tokens) if mask is None else starts & mask.bool()


class _ProbeMixer(nn.Module):
    told: Tensor | None = None

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        self.told = kwargs.get(POSITIONS)
        return hidden_states


@dataclass(eq=False)
class Positions:
    """Adds `position_ids` to the keywords that a module passes on, where a mixer beneath it will get them."""

    positions_at: int
    feeds_mixer: bool

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own = args[self.positions_at] if len(args) > self.positions_at else kwargs.get("position_ids")
        from_above = kwargs.pop(POSITIONS, None)
        if self.feeds_mixer:
            kwargs[POSITIONS] = from_above if own is None else own
        return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class PositionsSwap(Swap):
    """For a decoder layer."""

    switch = "linear_attention"
    kernel = "document boundaries"
    own_keywords = (POSITIONS,)

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return self, HandedPositionsSwap()

    def baseline(self) -> Swap:
        return self

    def relies_on(self, upstream: Forward, code: Code) -> None:
        """The forward runs as it is."""

    def feeds_mixer(self, module: nn.Module, found: Recognition) -> bool:
        return found.reader.child(module, MIXER) is not None

    def recognise(self, module: nn.Module, found: Recognition) -> Positions:
        return Positions(found.parameters.index("position_ids"), self.feeds_mixer(module, found))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if MIXER not in children_of(module):
            return
        mixer, positions = _ProbeMixer(), torch.arange(4)[None]
        twin = twin_of(
            module, children={name: mixer if name == MIXER else nn.Identity() for name in children_of(module)}
        )
        forward_with(self)(twin, noise(1, 4, WIDTH), position_embeddings=None, position_ids=positions)
        if mixer.told is not positions:
            raise Obstacle("it does not pass its keywords on to its linear attention")


class _HandedPositions(Positions):
    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(functools.partial(self._handing_over, inner), module, *args, **kwargs)

    def _handing_over(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        mixer = getattr(module, MIXER)
        call = functools.partial(mixer, **{name: kwargs[name] for name in BOUNDARIES if name in kwargs})
        return inner(StandIn(module, **{MIXER: StandIn(mixer, call)}), *args, **kwargs)


def _takes_boundaries(mixer: nn.Module, found: Recognition) -> bool:
    """Upstream's own forward would refuse these keywords, so a part of ours must be there to take them."""
    found.reader.attribute(mixer, "__class__")
    graft = graft_of(mixer)
    swaps = [] if graft is None else [swap for swap in graft.swaps if POSITIONS in swap.own_keywords]
    if graft is None or not swaps or has_own_forward(mixer, found.reader):
        return isinstance(mixer, _ProbeMixer)
    return Recognition(graft, mixer, found.reader, torch.compiler.is_compiling(), swaps[0]).runs(swaps[0])


@dataclass(frozen=True)
class HandedPositionsSwap(PositionsSwap):
    """For a layer that passes no keywords on to its mixer, as in Transformers 5.6."""

    def recognise(self, module: nn.Module, found: Recognition) -> Positions:
        mixer = found.reader.child(module, MIXER)
        if mixer is None or not _takes_boundaries(mixer, found):
            raise Obstacle("its linear attention does not run on our kernels", Alarm.NONE)
        return _HandedPositions(found.parameters.index("position_ids"), feeds_mixer=True)


@dataclass(frozen=True)
class ModelPositionsSwap(PositionsSwap):
    """For a decoder that gives its layers no positions when it has only M-RoPE's three axes."""

    demanded_by_strict = False

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return (self,)

    def feeds_mixer(self, module: nn.Module, found: Recognition) -> bool:
        return True

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        parameters = inspect.signature(upstream).parameters
        if "position_ids" not in parameters or "kwargs" not in parameters:
            raise Obstacle("it takes no position_ids, or no further keywords")
