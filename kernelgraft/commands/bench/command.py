"""What the command prints, and its exit status."""

import json
import math
import sys
from dataclasses import replace
from typing import Any

from ... import __version__
from ...kernels.runtime.device import kernel_device
from .estimate import LENGTH_STEP, Estimator, longest_that
from .plan import BadPlan, Plan, make_plan
from .sides import SIDES, Figures, time_side
from .timing.batches import Batch, tokens_of

TIMED, FAILED, BAD_PLAN, NO_GPU = range(4)
OK, OUT_OF_MEMORY = "ok", "out of memory"
# Where the search for the longest row begins, if no estimate can tell.
FIRST_LENGTH = 32768


def _side(found: Figures, real_tokens: float) -> Figures:
    if error := found.get("error"):
        is_full = "out of memory" in error.lower() or error.startswith("OutOfMemoryError")
        return {"status": OUT_OF_MEMORY if is_full else "failed", "error": error}
    loss = found["losses"][-1]
    return {
        "status": OK,
        "tokens_per_second": 1e3 * real_tokens / found["ms"],
        "step_ms": found["ms"],
        "peak_memory_gib": found["reserved_mib"] / 1024,
        "host_memory_gib": found.get("pinned_mib", 0) / 1024,
        "warm_up_s": sum(found["first_pass_steps_ms"]) / 1e3,
        # JSON has no NaN.
        "last_loss": loss if math.isfinite(loss) else None,
    }


def _job(plan: Plan) -> Figures:
    tokens = tokens_of(plan.batch, plan.steps)
    return {
        "kernelgraft": __version__,
        "model": plan.name,
        "model_type": plan.config.model_type,
        "parameters": plan.parameters,
        "batch_size": plan.batch.rows,
        "length": plan.batch.longest,
        "padding": 1 - tokens["real_tokens"] / tokens["padded_tokens"],
        "tokens_per_step": tokens["real_tokens"],
        "steps": plan.steps,
        "lora_rank": plan.lora.get("r"),
        "qlora": plan.qlora,
        "optimizer": plan.optimizer,
        "memory_gib": plan.memory,
        "checkpointing": plan.checkpointing,
        "switches": {
            name: str(value) if value == math.inf else value for name, value in plan.switches.items()
        },
        "notes": list(plan.notes),
    }


def summary(plan: Plan, found: dict[str, Figures]) -> Figures:
    job = _job(plan)
    plain, ours = (_side(found[side], job["tokens_per_step"]) for side in SIDES)
    both = plain["status"] == ours["status"] == OK
    return job | {
        "device": next((side["device"] for side in found.values() if "device" in side), None),
        "unpatched": plain,
        "patched": ours,
        "speedup": plain["step_ms"] / ours["step_ms"] if both else None,
        "memory_ratio": (
            ours["peak_memory_gib"] / plain["peak_memory_gib"] if both and plain["peak_memory_gib"] else None
        ),
        "report": found["patched"].get("report"),
    }


def _row(name: str, side: Figures) -> str:
    if side["status"] != OK:
        return f"{name:<10} {side['status']}"
    loss = "not finite" if side["last_loss"] is None else f"{side['last_loss']:.4f}"
    return (
        f"{name:<10} {side['tokens_per_second']:>10,.0f} {side['step_ms']:>10.1f} "
        f"{side['peak_memory_gib']:>10.2f} {side['warm_up_s']:>12.1f} {loss:>11}"
    )


def _verdict(result: Figures) -> str:
    statuses = tuple(result[side]["status"] for side in SIDES)
    if result["speedup"] is not None:
        memory = f", in {result['memory_ratio']:.0%} of the memory" if result["memory_ratio"] else ""
        return f"With kernelgraft it trains at {result['speedup']:.2f}x the speed{memory}."
    if statuses == (OUT_OF_MEMORY, OK):
        return "Unpatched, it runs out of memory. With kernelgraft it fits."
    if "failed" in statuses:
        return "\n".join(f"The {s} side failed: {result[s]['error']}" for s in SIDES if "error" in result[s])
    options = {"--lora": result["lora_rank"], "--qlora": result["qlora"]}
    ways = ", ".join([*(name for name, is_on in options.items() if not is_on), "a smaller --batch-size"])
    who = "Both sides run" if statuses[0] == OUT_OF_MEMORY else "Only the patched side runs"
    return f"{who} out of memory. Try {ways} or a smaller --length."


def _heading(result: Figures) -> list[str]:
    trained = (
        f"{'Q' * result['qlora']}LoRA of rank {result['lora_rank']}" if result["lora_rank"] else "all weights"
    )
    rows = f"{result['batch_size']} rows of {result['length']} tokens"
    if result["padding"]:
        rows = (
            f"{result['batch_size']} rows of up to {result['length']} tokens, {result['padding']:.0%} padding"
        )
    checkpointing = ", with checkpointing" * result["checkpointing"]
    cap = f", within {result['memory_gib']:g} GiB" if result["memory_gib"] else ""
    return [
        f"model: {result['model']}, of type {result['model_type']}, {result['parameters']:,} parameters",
        *(f"note: {note}" for note in result["notes"]),
        f"device: {result.get('device') or 'unknown'}{cap}",
        f"training: {trained}, in bf16, by {result['optimizer']}{checkpointing}; {rows}",
        "",
    ]


def _longest(result: Figures) -> list[str]:
    if result.get("longest_row") is None:
        return []
    length, verb = result["longest_row"], "fits" if "patched" in result else "is estimated to fit"
    return [
        f"The longest row that {verb} has {length:,} tokens."
        if length
        else f"No row of {result['length']:,} tokens {verb}."
    ]


def _estimate(found: Figures | None) -> str:
    if found is None:
        return "No estimate can be made, since the model has no single list of layers."
    tiles = f", and runs tiles of {found['tile']:,} tokens" * bool(found["tile"])
    verdict = {True: " It should fit.", False: " It should not fit.", None: ""}[found["fits"]]
    return (
        f"Estimate, not measured: a peak of {found['peak_memory_gib']:.1f} GiB without CUDA graphs, of "
        f"which the weights take {found['weights_gib']:.1f} and the optimizer {found['optimizer_gib']:.1f}."
        f"{verdict}\nOf {found['layers']} layers, the plan recomputes {found['recomputed_layers']}, "
        f"offloads {found['offloaded_layers']} to {found['host_memory_gib']:.1f} GiB on the host{tiles}."
    )


def as_text(result: Figures) -> str:
    if "patched" not in result:
        return "\n".join([*_heading(result), *_longest(result), _estimate(result["estimate"])])
    return "\n".join([
        *([result["report"], ""] if result["report"] else []),
        *_heading(result),
        f"{'':<10} {'tokens/s':>10} {'step, ms':>10} {'peak, GiB':>10} {'warm-up, s':>12} {'last loss':>11}",
        *(_row(side, result[side]) for side in SIDES),
        "",
        *_longest(result),
        _verdict(result),
    ])  # fmt: skip


def _refuse(message: str, as_json: bool, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return status


def _at_length(plan: Plan, length: int) -> Plan:
    return replace(plan, batch=Batch(plan.batch.rows, length or min(LENGTH_STEP, plan.most_length)))


def _search(plan: Plan, first: int) -> tuple[Plan, Figures, int | None]:
    """The plan at the longest row that trains, what its patched side found, and that length.

    A failure other than of memory ends the search, and is its result.
    """
    tried: dict[int, Figures] = {}
    failed: list[int] = []

    def fits(length: int) -> bool:
        if not failed:
            print(f"trying rows of {length:,} tokens", file=sys.stderr)
            tried[length] = time_side(_at_length(plan, length), "patched")
            failed.extend([length] * (_side(tried[length], 1)["status"] not in (OK, OUT_OF_MEMORY)))
        return not failed and "error" not in tried[length]

    longest = longest_that(fits, first, plan.most_length)
    shown = failed[0] if failed else longest or min(tried)
    return _at_length(plan, shown), tried[shown], None if failed else longest


def bench(name: str, as_json: bool, longest: bool, **options: Any) -> int:
    has_gpu, more = kernel_device() is not None, dict[str, Any]()
    try:
        if longest and not (has_gpu or options["memory"]):
            raise BadPlan("without a GPU, --longest needs --memory")
        plan = make_plan(name, **options)
        estimator = Estimator(plan)
    except BadPlan as error:
        return _refuse(str(error), as_json, BAD_PLAN)
    if not has_gpu:
        print("There is no GPU here, so nothing is timed.", file=sys.stderr)
        if longest:
            more = {"longest_row": estimator.longest()}
            plan = _at_length(plan, more["longest_row"])
        result: Figures = _job(plan) | more | {"device": "no GPU", "estimate": estimator.of(plan.batch)}
        print(json.dumps(result, indent=2) if as_json else as_text(result))
        return NO_GPU
    found = {}
    if longest:
        # Asking for the card's size would take some of its memory.
        first = estimator.longest() if plan.memory else FIRST_LENGTH
        plan, found["patched"], more["longest_row"] = _search(plan, first)
    found = {side: found.get(side) or time_side(plan, side) for side in SIDES}
    result = summary(plan, found) | more
    result["estimate"] = estimator.of(plan.batch)
    failed = [side for side in SIDES if result[side]["status"] not in (OK, OUT_OF_MEMORY)]
    for side in failed:
        print(f"the end of the {side} side's output:\n{found[side]['output']}", file=sys.stderr)
    print(json.dumps(result, indent=2) if as_json else as_text(result))
    return TIMED if result["patched"]["status"] == OK and not failed else FAILED
