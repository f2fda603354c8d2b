"""Where the documents of a packed batch begin. A decoder layer knows the positions; its mixer does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.probe import WIDTH, noise, twin_of
from ...graft.rebind import argument_reader
from ...patching.table import Forward, Mismatch, Swap

POSITIONS = "_kernelgraft_positions"
MIXER = "linear_attn"


def document_starts(x: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """For `x` of shape [batch, tokens, ...]: True at each document's first token, if anything tells."""
    batch, tokens = x.shape[:2]
    lengths, documents, positions = (arguments.get(name) for name in ("cu_seq_lens_q", "seq_idx", POSITIONS))
    if tokens == 1:
        return None
    if lengths is not None and batch == 1:
        starts = x.new_zeros(tokens + 1, dtype=torch.bool)
        return starts.index_fill_(0, lengths[1:].to(x.device, torch.int64), True)[None, :tokens]
    if documents is not None:
        return F.pad(documents.diff() != 0, (1, 0)).to(x.device)
    if positions is None:
        return None
    starts, mask = positions.to(x.device) == 0, arguments.get("attention_mask")
    # Padding often has position zero too.
    return starts.expand(batch, tokens) if mask is None else starts & mask.bool()


class _ProbeMixer(nn.Module):
    told: Tensor | None = None

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        self.told = kwargs.get(POSITIONS)
        return hidden_states


@dataclass(frozen=True)
class PositionsSwap(Swap):
    """Hands `position_ids` to a layer's linear attention, among the keywords that the layer passes on."""

    switch = "linear_attention"
    kernel = "document boundaries"

    def baseline(self) -> Swap:
        return self

    def build(self, upstream: Forward) -> Forward:
        positions_in = argument_reader(upstream, "position_ids")

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if MIXER in module._modules:
                kwargs[POSITIONS] = positions_in(args, kwargs)
            return upstream(module, *args, **kwargs)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if MIXER not in module._modules:
            return
        mixer, positions = _ProbeMixer(), torch.arange(4)[None]
        twin = twin_of(
            module, children={name: mixer if name == MIXER else nn.Identity() for name in module._modules}
        )
        self.build(upstream)(twin, noise(1, 4, WIDTH), position_embeddings=None, position_ids=positions)
        if mixer.told is not positions:
            raise Mismatch("it does not pass its keywords on to its linear attention")
