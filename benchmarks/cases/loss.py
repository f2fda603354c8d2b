"""Linear + cross-entropy."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft import kernels
from kernelgraft.graft.libraries.trl import HeadCall
from kernelgraft.kernels.ops.loss.autograd import Speculation
from kernelgraft.swaps.loss.trl_head import scores_for

from ..case import MATMULS, OURS, OpCase, against_size, beside_eager, liger, peer, random


def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


@torch.no_grad()
def bare_matmuls(x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    logits = x @ weight.T
    return [logits @ weight, *([logits.T @ x] if weight.requires_grad else [])]


def loss(tokens: int, hidden: int, vocabulary: int, frozen: bool = False) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        weight = random(vocabulary, hidden, scale=0.02, grad=not frozen)
        return random(tokens, hidden), weight, torch.randint(vocabulary, (tokens,), device="cuda")

    peers = {
        "Liger": liger("fused_linear_cross_entropy"),
        # By default CCE skips small gradients, and so computes another function.
        "CCE": partial(peer("cut_cross_entropy.linear_cross_entropy"), filter_eps=None),
        MATMULS: bare_matmuls,
    }
    return OpCase(
        f"loss {tokens}x{hidden}x{vocabulary}{' frozen head' * frozen}",
        inputs,
        beside_eager(kernels.linear_cross_entropy, eager, peers),
        flops=2 * (2 if frozen else 3) * tokens * hidden * vocabulary,
    )


def trls_head(call: HeadCall) -> tuple[Tensor, ...]:
    return importlib.import_module("trl.kernels").ChunkedLogProbFunction.apply(*call)


def under_trl(trainer: str, tokens: int, hidden: int, vocabulary: int, frozen: bool) -> OpCase:
    """The head as TRL's trainers call it, with the metrics that they log. DPO's tokens weigh differently."""
    outputs = ("entropy", "is_top1", *(("mean_logits",) if trainer == "DPO" else ()))

    def objective(
        head: Callable[[HeadCall], tuple[Tensor, ...]], x: Tensor, weight: Tensor, target: Tensor
    ) -> Tensor:
        logprobs = head(HeadCall(x, weight, None, target, 1.0, 32768, None, 1.0, outputs))[0]
        return logprobs if trainer == "DPO" else logprobs.mean()

    speculation = Speculation()
    heads = {OURS: lambda call: scores_for(call, speculation), "TRL": trls_head}
    return OpCase(
        f"TRL head {trainer} {tokens}x{hidden}x{vocabulary}{' frozen head' * frozen}",
        loss(tokens, hidden, vocabulary, frozen).inputs,
        {name: partial(objective, head) for name, head in heads.items()},
        flops=2 * (2 if frozen else 3) * tokens * hidden * vocabulary,
    )


CASES = [
    *against_size("linear_cross_entropy", lambda tokens: loss(tokens, 2048, 151936), 512, 2048, 8192),
    loss(8192, 2048, 151936, frozen=True),
    loss(8192, 4096, 128256),
    *(
        under_trl(trainer, 4096, 2048, 128256, frozen)
        for trainer in ("SFT", "DPO")
        for frozen in (True, False)
    ),
]
