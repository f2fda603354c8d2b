"""What the command prints, and its exit status."""

import json
import math
import sys
from typing import Any

from ... import __version__
from ...kernels.runtime.device import kernel_device
from .plan import BadPlan, Plan, make_plan
from .sides import SIDES, Figures, time_side
from .timing.batches import tokens_of

TIMED, FAILED, BAD_PLAN, NO_GPU = range(4)
OK, OUT_OF_MEMORY = "ok", "out of memory"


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
        "warm_up_s": sum(found["first_pass_steps_ms"]) / 1e3,
        # JSON has no NaN.
        "last_loss": loss if math.isfinite(loss) else None,
    }


def summary(plan: Plan, found: dict[str, Figures]) -> Figures:
    tokens = tokens_of(plan.batch, plan.steps)
    plain, ours = (_side(found[side], tokens["real_tokens"]) for side in SIDES)
    both = plain["status"] == ours["status"] == OK
    return {
        "kernelgraft": __version__,
        "device": next((side["device"] for side in found.values() if "device" in side), None),
        "model": plan.name,
        "model_type": plan.config.model_type,
        "parameters": plan.parameters,
        "batch_size": plan.batch.rows,
        "length": plan.batch.longest,
        "padding": 1 - tokens["real_tokens"] / tokens["padded_tokens"],
        "tokens_per_step": tokens["real_tokens"],
        "steps": plan.steps,
        "lora_rank": plan.lora.get("r"),
        "checkpointing": plan.checkpointing,
        "switches": {
            name: str(value) if value == math.inf else value for name, value in plan.switches.items()
        },
        "unpatched": plain,
        "patched": ours,
        "speedup": plain["step_ms"] / ours["step_ms"] if both else None,
        "memory_ratio": (
            ours["peak_memory_gib"] / plain["peak_memory_gib"] if both and plain["peak_memory_gib"] else None
        ),
        "report": found["patched"].get("report"),
        "notes": list(plan.notes),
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
    options = {"--lora": result["lora_rank"], "--checkpointing": result["checkpointing"]}
    ways = ", ".join([*(name for name, is_on in options.items() if not is_on), "a smaller --batch-size"])
    who = "Both sides run" if statuses[0] == OUT_OF_MEMORY else "Only the patched side runs"
    return f"{who} out of memory. Try {ways} or a smaller --length."


def as_text(result: Figures) -> str:
    trained = f"LoRA of rank {result['lora_rank']}" if result["lora_rank"] else "all weights"
    rows = f"{result['batch_size']} rows of {result['length']} tokens"
    if result["padding"]:
        rows = (
            f"{result['batch_size']} rows of up to {result['length']} tokens, {result['padding']:.0%} padding"
        )
    return "\n".join([
        *([result["report"], ""] if result["report"] else []),
        f"model: {result['model']}, of type {result['model_type']}, {result['parameters']:,} parameters",
        *(f"note: {note}" for note in result["notes"]),
        f"device: {result['device'] or 'unknown'}",
        f"training: {trained}, in bf16{', with checkpointing' * result['checkpointing']}; {rows}",
        "",
        f"{'':<10} {'tokens/s':>10} {'step, ms':>10} {'peak, GiB':>10} {'warm-up, s':>12} {'last loss':>11}",
        *(_row(side, result[side]) for side in SIDES),
        "",
        _verdict(result),
    ])  # fmt: skip


def _refuse(message: str, as_json: bool, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return status


def bench(name: str, as_json: bool, **options: Any) -> int:
    try:
        plan = make_plan(name, **options)
    except BadPlan as error:
        return _refuse(str(error), as_json, BAD_PLAN)
    if kernel_device() is None:
        message = f"there is no GPU here, so there is nothing to time. `kernelgraft check {name}` needs none"
        return _refuse(message, as_json, NO_GPU)
    found = {side: time_side(plan, side) for side in SIDES}
    result = summary(plan, found)
    failed = [side for side in SIDES if result[side]["status"] not in (OK, OUT_OF_MEMORY)]
    for side in failed:
        print(f"the end of the {side} side's output:\n{found[side]['output']}", file=sys.stderr)
    print(json.dumps(result, indent=2) if as_json else as_text(result))
    return TIMED if result["patched"]["status"] == OK and not failed else FAILED
