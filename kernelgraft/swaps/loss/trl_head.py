"""Our head in the place of TRL's, in a clone of the forward that TRL sets on a model.

TRL's makes the logits again in the backward pass. Ours makes the gradients while they exist, which spares one
matmul of four, or of three with a frozen head.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported, quiet, unsupported_tensor
from ...graft.guard import Reader
from ...graft.libraries import trl
from ...graft.probe import WIDTH, compare, noise, run_probe
from ...graft.records import note_fallback
from ...kernels.ops.loss.api import OP, token_scores
from ...kernels.ops.loss.autograd import Speculation
from ...kernels.ops.loss.reference import Options
from ...kernels.runtime.device import autocast_dtype, has_kernels
from ..children import SHARDING
from .transform import Transform

# Our names for the outputs that we make. The log-probabilities always come first.
_SCORES = {"entropy": "entropy", "mean_logits": "mean_logit", "is_top1": "is_top"}


def _declined(code: Code, reason: str) -> Unsupported:
    return quiet(code, f"{trl.CHUNKED_HEAD}; ours does not take its place, since {reason}")


def scores_for(call: trl.HeadCall, speculation: Speculation | None = None) -> tuple[Tensor | None, ...]:
    """What TRL's function returns."""
    transform = Transform(call.logit_scale, call.final_logit_softcapping, call.vocab_size)
    options = Options(**transform.times(1 / call.temperature).options(call.weight))
    weight, bias = transform.rows_of(call.weight, call.bias)
    wanted = tuple(ours for theirs, ours in _SCORES.items() if theirs in call.outputs)
    scores = token_scores(call.hidden, weight, call.targets, bias, options, wanted, speculation)
    is_top = None if scores.is_top is None else scores.is_top.bool()
    return trl.HeadOutput(-scores.loss, scores.entropy, None, scores.mean_logit, is_top, None)


def _probe(function: Any) -> None:
    taken = trl.count_of_arguments(function)
    hidden, weight, bias = leaves = [x.requires_grad_() for x in (noise(6, 4), noise(WIDTH, 4), noise(WIDTH))]
    likeliest = torch.nn.functional.linear(hidden, weight, bias)[:, : WIDTH - 3].argmax(-1)
    targets = (likeliest + torch.arange(6) % 2) % (WIDTH - 3)
    plain = trl.HeadCall(hidden, weight, bias, targets, 1.0, WIDTH // 2, None, 1.0, ())
    full = plain._replace(temperature=0.7, final_logit_softcapping=3.0, logit_scale=0.5, outputs=(*_SCORES,))
    if taken == len(full):
        full = full._replace(vocab_size=WIDTH - 3)
    for call in (plain, full):
        theirs, ours = function.apply(*call[:taken]), scores_for(call)
        if [getattr(y, "dtype", None) for y in theirs] != [getattr(y, "dtype", None) for y in ours]:
            raise Unsupported(Code.FORMULA, "it has other outputs than the kernel")
        compare(_in_float32(theirs), _in_float32(ours), leaves)


def _in_float32(outputs: tuple[Tensor | None, ...]) -> Callable[[], list[Tensor]]:
    return lambda: [y.float() for y in outputs if y is not None]


class FusedHead:
    """It has the `apply` of TRL's function. It serves `model` for as long as `is_wanted` says so."""

    def __init__(self, model: nn.Module, theirs: trl.ChunkedHead, is_wanted: Callable[[], bool]) -> None:
        self.model, self.theirs, self.is_wanted = weakref.ref(model), theirs, is_wanted
        self.speculation, self.probed = Speculation(), theirs.function
        self.refusal = run_probe(lambda: _probe(self.probed))

    def fallback(self) -> Unsupported | None:
        """Why no call would be ours."""
        model: Any = self.model()
        if model is None or not self.is_wanted():
            return _declined(Code.SWITCHED_OFF, "fused_loss is off")
        head = model.get_output_embeddings()
        # TRL's backward pass gathers a weight that ZeRO-3 has released.
        if Reader().is_hooked(head):
            code = Code.HOOK if Reader().is_hooked(head, SHARDING) else Code.SHARDED
            return _declined(code, "the head is sharded, or has a hook")
        if self.refusal is not None:
            return _declined(Code.FORMULA, f"TRL's is not the one that we know: {self.refusal.reason}")
        if self.theirs.function is not self.probed:
            return _declined(Code.REPLACED, "someone has replaced TRL's")
        if unknown := set(self.theirs.outputs) - {"log_probs", *_SCORES}:
            return _declined(Code.TRL_HEAD, f"the trainer asks for {', '.join(sorted(unknown))}")
        if self.theirs.in_float32:
            return _declined(Code.TRL_HEAD, "cast_lm_head_to_fp32 is on")
        device = head.weight.device
        return None if has_kernels(device) else _declined(Code.HARDWARE, f"the head is on {device}")

    def _fallback_for(self, call: trl.HeadCall) -> Unsupported | None:
        if call.support_ids is not None or call.score_ids is not None:
            return _declined(Code.TRL_HEAD, "the call scores or normalises over chosen tokens")
        if fallback := unsupported_tensor(call.hidden, call.weight, call.bias):
            return _declined(fallback.code, fallback.reason)
        dtypes = {x.dtype for x in (call.hidden, call.weight, call.bias) if x is not None}
        if len(dtypes) > 1 and autocast_dtype(call.hidden) is None:
            return _declined(Code.DTYPE, "the head has another dtype than its input")
        factors = call.temperature, call.logit_scale, call.final_logit_softcapping
        if any(factor is not None and not factor > 0 for factor in factors):
            return _declined(Code.ARGUMENT, "a scale of its logits is not positive")
        return None

    def apply(self, *args: Any) -> Any:
        if not torch.compiler.is_compiling():
            fallback = self.fallback() or self._fallback_for(trl.HeadCall(*args))
            if fallback is None:
                return scores_for(trl.HeadCall(*args), self.speculation)
            if (model := self.model()) is not None and self.is_wanted():
                note_fallback(OP, fallback, model)
        return self.theirs.function.apply(*args)


def replace_trls_head(model: nn.Module, is_wanted: Callable[[], bool]) -> None:
    """Nothing happens unless TRL's forward is the outermost, and has the head that we know by name."""
    theirs = trl.chunked_head_of(model)
    if theirs is not None:
        trl.replace_head(model, FusedHead(model, theirs, is_wanted))


def fallback_under_trl(model: nn.Module) -> Unsupported | None:
    """For a model that has TRL's forward."""
    ours = trl.replacement_in(model)
    return quiet(Code.TRL_HEAD, trl.CHUNKED_HEAD) if ours is None else ours.fallback()
