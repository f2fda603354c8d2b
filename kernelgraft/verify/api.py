"""The call."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.classes import swaps_of
from ..graft.libraries import transformers
from ..graft.records import RECORDS
from ..kernels.runtime.launch import launch_counts
from ..kernels.runtime.torch_private import is_compiled
from ..patching.apply import ModelPatch, patch_model
from ..patching.report import FLOAT64, report
from ..patching.table import read_switches
from ..step.graphs.state import without_replay
from ..swaps.kinds import Kind, classify
from ..swaps.linear.fp8 import FP8Swap
from .ops import Judge, least_limits
from .replay import decoders_with_graphs, judge_replay, replayed_step
from .rounding import FLOAT32_UNIT
from .step import Step, paths_in
from .verdict import Verdict
from .whole import Comparison, Swaps

GIB = 2**30
# Transformers' loss holds each logit and its gradient in several dtypes, here in float64 too.
BYTES_PER_LOGIT = 32
# The ops of other switches may make their matmuls.
IN_OTHERS_OPS = {"lora", "fp8", "attention"}


def verify(model: nn.Module, batch: Mapping[str, Any]) -> Verdict:
    """Run training steps on `batch`, and judge each op alone, the CUDA graphs, and the whole model.

    A model that is not patched is checked with the default switches. Call this under the autocast that
    training uses. The verdict says how finely it could see, and what it could not check. The model, its
    gradients and the random state are left as they were.
    """
    if {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.float64}:
        raise ValueError(f"verify: no kernel would run, because {FLOAT64.reason}")
    step = Step(model, batch)
    with ModelPatch(model):
        # These passes are not the job's, so its report must not count them.
        RECORDS.update({module: RECORDS[module].copy() for module in model.modules() if module in RECORDS})
        if not any(map(swaps_of, model.modules())):
            patch_model(model, read_switches({}), strict=False)
        with step.on_aliases():
            return _verify(step)


def _drops_out(module: nn.Module) -> bool:
    # BERT's attention only reads the rate of its child, and applies it by its own mode.
    owners = [module, *module.children()] if classify(module) is Kind.ATTENTION else [module]
    return any(map(transformers.random_rates, owners))


def _positions_beyond_memory(step: Step) -> int | None:
    """The most positions whose logits are small beside the model, if the batch has more."""
    inputs = step.batch.get("input_ids", step.batch.get("inputs_embeds"))
    widths = [getattr(module, "out_features", 0) for module in step.model.modules()]
    if not isinstance(inputs, Tensor) or not any(widths):
        return None
    budget = max(GIB, sum(parameter.nbytes for parameter in step.model.parameters()) // 4)
    most = budget // (BYTES_PER_LOGIT * max(widths))
    return most if inputs.shape[:2].numel() > most else None


def _comparisons(step: Step, swaps: Swaps, large: bool) -> Iterator[Comparison]:
    dropouts = [module for module in step.model.modules() if _drops_out(module)]
    if dropouts and any(step.batch.get(name) is not None for name in ("attention_mask", "position_ids")):
        # Dropout draws other masks on a flattened batch, so each of the two is compared without the other.
        yield Comparison(step, swaps, large, unpads=False)
        yield Comparison(step, swaps, large, in_eval=dropouts)
    else:
        yield Comparison(step, swaps, large)


def _on_trainings_path(step: Step, swaps: Swaps, whole: Comparison) -> Verdict:
    """The verdict on the parts alone."""
    model, unchecked = step.model, []
    swaps.keep_only(swaps.all)
    compiled = any(map(is_compiled, model.modules()))
    with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
        replayed, launches = replayed_step(step), launch_counts.total()
        with without_replay(), Judge(model) as judge:
            launched = step()
    parts, found = judge.parts(), report(model)
    idle = {entry.switch for entry in found.swapped} - {part.switch for part in parts} - IN_OTHERS_OPS
    if launches == launch_counts.total():
        unchecked.append("the Triton kernels, since none ran; the parts above ran in plain PyTorch")
    elif idle:
        unchecked.append(f"{' and '.join(sorted(idle))}, whose kernels did not run on this batch")
    if replayed is not None:
        parts.append(judge_replay(step, replayed, launched, whole.limits, least_limits(whole.unit).scale))
    elif decoders_with_graphs(model):
        unchecked.append("the CUDA graphs, since this batch is not replayed")
    if judge.overwritten:
        names = ", ".join(sorted(judge.overwritten))
        unchecked.append(f"the gradients of {names} alone, since the model overwrites their input")
    if compiled:
        unchecked.append("the parts under torch.compile; they were judged without it")
    module, switch = next(((part.module, part.switch) for part in parts if not part.ok), (None, None))
    return Verdict((), found.backend, module, switch, tuple(parts), tuple(unchecked))


def _unseen_by(whole: Comparison, most_positions: int | None) -> Iterator[str]:
    if whole.zeros:
        others, verb = (f" and {len(whole.zeros) - 1} more", "are") if whole.zeros[1:] else ("", "is")
        yield f"the gradient of {whole.zeros[0]}{others}, which {verb} zero on this batch"
    if whole.shared:
        yield f"the fused loss against Transformers' own, which runs up to {most_positions:,} positions"
    if any(isinstance(swap, FP8Swap) and swap.names for _, swap in whole.swaps.all):
        yield "the whole model in fp8, whose rounding would hide any fault; it was checked without fp8"


def _notes_on(whole: Comparison) -> Iterator[str]:
    if whole.unit > FLOAT32_UNIT:
        yield "rounding blurs the whole model's check; for a sharp one, run it in plain float32"
    if randomized := whole.step.randomized:
        yield f"matrices of zeros, as in a fresh adapter, were temporarily randomized: {randomized} of them"


def _verify(step: Step) -> Verdict:
    swaps, most_positions = Swaps(step.model), _positions_beyond_memory(step)
    comparisons = _comparisons(step, swaps, large=most_positions is not None)
    whole = next(comparisons)
    verdict = _on_trainings_path(step, swaps, whole)
    if not verdict:
        return replace(verdict, differences=whole.differences(insist=False))
    verdict = replace(verdict, differences=whole.differences())
    if verdict and (second := next(comparisons, None)):
        whole, verdict = second, replace(verdict, differences=second.differences())
    if not verdict:
        culprit, swap = whole.culprit()
        return replace(verdict, module=paths_in(step.model)[culprit], switch=swap.switch)
    unchecked = *verdict.unchecked, *_unseen_by(whole, most_positions)
    return replace(verdict, unchecked=unchecked, notes=tuple(_notes_on(whole)))
