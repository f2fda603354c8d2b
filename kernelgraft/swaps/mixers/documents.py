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
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.guard import Reader
from ...graft.proxy import Proxy
from ...graft.recognition import Recognition
from ...graft.swap import Forward, Part, Swap
from ..children import SHARDING, interception
from ..packed_batch import BATCH, PackedBatch

# By this keyword, a mixer tells its helpers what `document_starts` has found.
STARTS = "_kernelgraft_starts"
BOUNDARIES = ("cu_seq_lens_q", "seq_idx", BATCH)
MIXER, BACKBONE = "linear_attn", "backbone"


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a mixer with one of our swaps."""
    return any(swap.is_recurrent for swap in swaps_of(module))


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and not is_recurrent(module)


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


def document_starts(
    x: Tensor, arguments: Mapping[str, Any], positions: Tensor | None = None
) -> Tensor | None:
    """For `x` of shape [batch, tokens, ...]: True at each document's first token, if anything tells."""
    batch, tokens = x.shape[:2]
    lengths, documents, packed = (arguments.get(name) for name in BOUNDARIES)
    if tokens == 1:
        return None
    if packed is not None:
        return packed.starts.to(x.device)
    if lengths is not None and batch == 1:
        starts = x.new_zeros(tokens + 1, dtype=torch.bool)
        return starts.index_fill_(0, lengths[1:].to(x.device, torch.int64), True)[None, :tokens]
    if documents is not None:
        return F.pad(documents.diff() != 0, (1, 0)).to(x.device)
    if positions is None or positions.shape[-1] != tokens:
        return None
    return _restarts(positions.to(x.device)).expand(batch, tokens)


def _starts_in_call(x: Tensor, given: Mapping[str, Any], attention: Any) -> Tensor | None:
    """`document_starts` for a decoder's call. `attention` is its config, if it has attention."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or positions is None:
        return document_starts(x, given, positions)
    # Under a mask, attention sees a row as one document. Flash attention drops a mask that hides nothing.
    if attention is not None and "flash" not in str(getattr(attention, "_attn_implementation", None)):
        return document_starts(x, given)
    starts = document_starts(x, given, positions)
    if starts is None or any(given.get(name) is not None for name in BOUNDARIES):
        return starts
    real = mask[:, -x.shape[1] :].bool().to(x.device)
    # Padding often has one position throughout.
    return starts & (real if attention is None else real.all())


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


@dataclass(eq=False)
class _TellStarts:
    parameters: tuple[str, ...]
    has_attention: bool

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if isinstance(x, Tensor) and x.ndim > 1:
            starts = _starts_in_call(x, given, module.config if self.has_attention else None)
            if starts is not None:
                kwargs[BATCH] = PackedBatch(starts=starts)
        return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class DocumentsSwap(Swap):
    """Tells a decoder's mixers where the documents begin."""

    switch = "linear_attention"
    kernel = "document boundaries"
    demanded_by_strict = False

    def baseline(self) -> Swap:
        return self

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def has_work(self, module: nn.Module) -> bool:
        return has_recurrence(module)

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _TellStarts(found.parameters, any(map(_is_attention, module.modules())))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if "kwargs" not in inspect.signature(upstream).parameters:
            raise Unsupported(Code.LIBRARY_VERSION, "it takes no further keywords")


def _passing_on(
    child: str, names: tuple[str, ...], inner: Forward, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    told = {name: kwargs[name] for name in names if kwargs.get(name) is not None}
    if told:
        called = getattr(module, child)
        module = Proxy(module, **{child: Proxy(called, functools.partial(called, **told))})
    return inner(module, *args, **kwargs)


def _takes_boundaries(mixer: nn.Module | None, reader: Reader) -> bool:
    """Whether a part of ours takes the keywords that upstream's own forward would refuse."""
    graft = None if mixer is None or not reader.attribute(mixer, "__class__") else graft_of(mixer)
    swaps = [] if graft is None else [swap for swap in graft.swaps if "seq_idx" in swap.own_keywords]
    if mixer is None or graft is None or not swaps or interception(mixer, reader, SHARDING) is Code.REPLACED:
        return False
    return Recognition(graft, mixer, reader, torch.compiler.is_compiling(), swaps[0]).runs(swaps[0])


@dataclass(frozen=True)
class PassBoundariesSwap(DocumentsSwap):
    """For a module that keeps its keywords from a child.

    Transformers 5.6's Qwen3-Next layer keeps them from its mixer, and 5.17's Mamba-2 from its backbone.
    """

    child: str = MIXER

    def has_work(self, module: nn.Module) -> bool:
        """The decoder's swap speaks for it in the report."""
        return False

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:  # type: ignore[override]
        if self.child == BACKBONE:
            return functools.partial(_passing_on, BACKBONE, (*BOUNDARIES, "position_ids"))
        needed = _takes_boundaries(found.reader.child(module, MIXER), found.reader)
        return functools.partial(_passing_on, MIXER, (BATCH,)) if needed else None

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        super().probe(
            module, upstream_class(getattr(module, BACKBONE)).forward if self.child == BACKBONE else upstream
        )
