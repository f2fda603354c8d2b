"""Where the documents of a packed batch begin. The model knows the positions; a mixer does not."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import graft_of, swaps_of, upstream_class
from ...graft.code import Code
from ...graft.obstacles import Obstacle, because
from ...graft.probe import WIDTH, noise, twin_of
from ...graft.recognition import Recognition, forward_with
from ...graft.stand_in import StandIn
from ...graft.swap import Forward, Part, Swap
from ...kernels.runtime.torch_private import children_of
from ..children import has_own_forward

POSITIONS = "_kernelgraft_positions"
# By this keyword, a mixer's helpers get what `document_starts` has found.
STARTS = "_kernelgraft_starts"
BOUNDARIES = ("cu_seq_lens_q", "seq_idx", POSITIONS)
MIXER, BACKBONE = "linear_attn", "backbone"


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a mixer with one of our swaps."""
    return any(swap.is_recurrent for swap in swaps_of(module))


def has_recurrence(model: nn.Module) -> bool:
    return any(map(is_recurrent, model.modules()))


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


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """A mixer's input, and its keywords with the mask among them."""
    named = {"attention_mask": args[2]} if len(args) > 2 else {}
    named |= kwargs
    # Older releases hand a 4-D mask on, though it is for the other layers.
    if getattr(named.get("attention_mask"), "ndim", 2) != 2:
        del named["attention_mask"]
    return args[0] if args else kwargs["hidden_states"], named


def starts_among(kwargs: Mapping[str, Any], x: Tensor) -> Tensor | None:
    """For a helper that gets the tokens `x`. Upstream may keep a call's last ones for another helper."""
    starts = kwargs.get(STARTS)
    return None if starts is None else starts[:, : x.shape[1]]


class _ProbeMixer(nn.Module):
    told: Tensor | None = None

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        self.told = kwargs.get(POSITIONS)
        return hidden_states


@dataclass(eq=False)
class Positions:
    """Adds `position_ids` to the keywords that a module passes on, where a mixer beneath it will get them."""

    # None for a module that takes them only among its further keywords.
    positions_at: int | None
    feeds_mixer: bool

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        place, from_above = self.positions_at, kwargs.pop(POSITIONS, None)
        own = args[place] if place is not None and place < len(args) else kwargs.get("position_ids")
        positions = from_above if own is None else own
        if self.feeds_mixer and positions is not None:
            kwargs[POSITIONS] = positions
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
        place = found.parameters.index("position_ids") if "position_ids" in found.parameters else None
        return Positions(place, self.feeds_mixer(module, found))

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
            raise because("its linear attention does not run on our kernels")
        return _HandedPositions(found.parameters.index("position_ids"), feeds_mixer=True)


@dataclass(frozen=True)
class ModelPositionsSwap(PositionsSwap):
    """For a decoder. Its layers may get no positions, as with M-RoPE, or ones that it has made up."""

    demanded_by_strict = False

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return (self,)

    def feeds_mixer(self, module: nn.Module, found: Recognition) -> bool:
        return True

    def has_work(self, module: nn.Module) -> bool:
        return has_recurrence(module)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if "kwargs" not in inspect.signature(upstream).parameters:
            raise Obstacle("it takes no further keywords")


def _handing_to_backbone(inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    told = {name: kwargs[name] for name in (*BOUNDARIES, "position_ids") if kwargs.get(name) is not None}
    if not told:
        return inner(module, *args, **kwargs)
    backbone = getattr(module, BACKBONE)
    stand_in = StandIn(module, **{BACKBONE: StandIn(backbone, functools.partial(backbone, **told))})
    return inner(stand_in, *args, **kwargs)


@dataclass(frozen=True)
class BackbonePositionsSwap(Swap):
    """For Mamba-2's language model, which in Transformers 5.17 gives its keywords only to the loss."""

    switch = PositionsSwap.switch
    kernel = PositionsSwap.kernel
    demanded_by_strict = False

    def baseline(self) -> Swap:
        return self

    def relies_on(self, upstream: Forward, code: Code) -> None:
        """The forward runs as it is."""

    def has_work(self, module: nn.Module) -> bool:
        """The backbone's swap speaks for it in the report."""
        return False

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _handing_to_backbone

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        ModelPositionsSwap().probe(module, upstream_class(getattr(module, BACKBONE)).forward)
