"""Where the documents of a packed batch begin. The model knows the positions; a mixer does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import forward_parameters
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.swap import Forward, KernelSwap, Part, Recognition, Swap
from ..kinds import Kind, classify
from ..packed_batch import BATCH, PackedBatch, has_recurrence

# By this keyword, a mixer tells its helpers what `document_starts` has found.
STARTS = "_kernelgraft_starts"
BOUNDARIES = ("cu_seq_lens_q", "seq_idx", BATCH)


def _restarts(positions: Tensor) -> Tensor:
    """True where the positions, [batch, tokens] or [axes, batch, tokens], do not increase.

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
    """True at each document's first token in `x`, [batch, tokens, ...]. None if no argument gives them."""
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
    """The starts for a helper's tokens `x`. Upstream may keep a call's last ones for another helper."""
    starts = kwargs.get(STARTS)
    return None if starts is None else starts[:, : x.shape[1]]


def check_takes_keywords(module: nn.Module) -> None:
    if "kwargs" not in forward_parameters(module):
        raise Unsupported(Code.LIBRARY_VERSION, "it takes no further keywords")


@dataclass(eq=False)
class _PassStarts:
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
class DocumentsSwap(KernelSwap):
    """Tells a decoder's mixers where the documents begin."""

    switch = "linear_attention"
    kernel = "document boundaries"

    has_attention: bool = True

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return (DocumentsSwap(Kind.ATTENTION in map(classify, module.modules())),)

    def baseline(self) -> Swap:
        return self

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def has_work(self, module: nn.Module) -> bool:
        return has_recurrence(module)

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _PassStarts(found.parameters, self.has_attention)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        check_takes_keywords(module)
