"""A packed batch, and the references for such batches."""

import torch
import torch.nn.functional as F
from torch import nn

from kernelgraft import apply_kernels, report
from kernelgraft.graft.classes import patched_class, set_class, swaps_of, upstream_class
from support import DEVICE

LENGTHS = [1, 3, 65]


def packed_batch(told_by="position_ids"):
    tokens = torch.randint(3, 100, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(DEVICE)
    told = {
        "position_ids": positions,
        "cu_seq_lens_q": torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0).int(),
        "seq_idx": (positions == 0).cumsum(1).int(),
    }
    labels = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens, "labels": labels, "use_cache": False, told_by: told[told_by]}


class SeparatelyUnlessPatched(nn.Module):
    """Unpatched, the model sees each document in a call of its own."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.set_experts_implementation = model.set_experts_implementation

    def forward(self, input_ids, labels, **packing):
        if report(self.model).swapped:
            return self.model(input_ids, labels=labels, **packing).loss
        pieces = [self.model(tokens, use_cache=False).logits for tokens in input_ids.split(LENGTHS, 1)]
        return F.cross_entropy(torch.cat(pieces, 1)[0, :-1], labels[0, 1:])


def with_separate_documents(model):
    """Transformers' own code, but its linear attention runs each document alone, as in `verify`."""
    apply_kernels(model)
    for module in model.modules():
        baselines = tuple(filter(None, (swap.baseline() for swap in swaps_of(module))))
        set_class(module, patched_class(upstream_class(module), baselines))
    return model
