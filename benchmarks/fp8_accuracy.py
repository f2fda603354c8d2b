"""python -m benchmarks.fp8_accuracy {products,curves,pretrained}: what fp8 costs in accuracy, as a table.

fp8 is forced on at any size. Without its hardware, the same casts are multiplied in float32.
"""

import argparse
import copy
import functools
import itertools
import multiprocessing
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernelgraft
from kernelgraft.kernels.ops.linear.api import linear_group
from kernelgraft.kernels.ops.linear.casts import FP8_MATMUL
from kernelgraft.kernels.ops.linear.parts import Linear
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.runtime.launch import launch_counts
from kernelgraft.swaps.linear import fp8_limits

from .models import with_lora
from .present import Row, table
from .text import DEVICE, batches, loss_on, python_source, train

SEEDS, LAST = range(3), 50
SHAPE = {"vocab_size": 256, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "use_cache": False}
OTHER_TEXT = [f"{name}/**/*.py" for name in ("asyncio", "email", "http", "logging", "multiprocessing", "xml")]
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


def error(value: Tensor, truth: Tensor) -> str:
    return f"{(value.double() - truth).norm() / truth.norm():.2%}"


def products(tokens: int = 2048, width: int = 4096) -> str:
    def results(tensors: list[Tensor], dtype: torch.dtype, fp8: bool) -> list[Tensor]:
        x, weight, dy = (each.to(DEVICE, dtype).requires_grad_() for each in tensors)
        y = x @ weight.t() if dtype == torch.float64 else linear_group(x, [Linear(Dense(weight))], fp8)[0]
        return [y.detach(), *torch.autograd.grad(y, (x, weight), dy)]

    rows = []
    for inputs, outlier in (("normal", None), ("with one input of 10⁴", 1e4)):
        torch.manual_seed(0)
        tensors = [torch.randn(height, width).bfloat16() for height in (tokens, width, tokens)]
        if outlier:
            tensors[0][0, 0] = outlier
        truth = results(tensors, torch.float64, False)
        for name, fp8 in (("bf16", False), ("fp8", True)):
            # Without the outlier's own row and column, which would hide the others.
            pairs = zip(results(tensors, torch.bfloat16, fp8), truth, strict=True)
            rows.append([f"{name}, {inputs}", *(error(found[1:, 1:], true[1:, 1:]) for found, true in pairs)])
    return table(["Product", "Output", "Input's gradient", "Weight's gradient"], rows)


def trained(start: Any, data: Tensor, rate: float, fp8: bool) -> tuple[Any, list[float]]:
    """A copy of `start` after training, and its losses."""
    fp8_limits.LIMITS, model = fp8_limits.NO_LIMITS, copy.deepcopy(start)
    before = launch_counts[FP8_MATMUL]
    with kernelgraft.apply_kernels(model, fp8=fp8):
        losses = train(model, data, rate)
    ran = launch_counts[FP8_MATMUL] - before
    print(f"{model.config.model_type}, fp8={fp8}: {ran:,} products in fp8", flush=True)
    if bool(ran) != fp8:
        raise RuntimeError("that is not what was asked for")
    return model, losses


def curves_of(model_type: str, seed: int, steps: int) -> dict[tuple[str, bool], list[float]]:
    """All weights from a random start, and then LoRA on other text, over the model that bf16 gave."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def data(*patterns: str) -> Tensor:
        return batches(python_source(*patterns), steps, 8, 512, seed)

    torch.manual_seed(seed)
    start = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE)).to(DEVICE)
    full = {fp8: trained(start, data("*.py"), 3e-4, fp8) for fp8 in (False, True)}
    adapted = with_lora(full[False][0].bfloat16(), **LORA)
    lora = {fp8: trained(adapted, data(*OTHER_TEXT), 1e-3, fp8) for fp8 in (False, True)}
    runs = {"all weights": full, "LoRA": lora}
    return {(name, fp8): losses for name, pair in runs.items() for fp8, (_, losses) in pair.items()}


def curves(steps: int, plot: Path) -> str:
    from matplotlib.figure import Figure

    keys = list(itertools.product(("llama", "nemotron"), SEEDS))
    with multiprocessing.get_context("spawn").Pool(len(keys)) as pool:
        found = dict(zip(keys, pool.starmap(functools.partial(curves_of, steps=steps), keys), strict=True))
    figure, rows = Figure((10, 6), layout="constrained"), []
    cases = itertools.product(("llama", "nemotron"), ("all weights", "LoRA"))
    for axes, (model_type, training) in zip(figure.subplots(2, 2).flat, cases, strict=True):
        ends = {}
        for fp8, name in ((False, "bf16"), (True, "fp8")):
            runs = torch.tensor([found[model_type, seed][training, fp8] for seed in SEEDS])
            axes.plot(runs.mean(0), label=name, linewidth=0.7)
            ends[fp8] = runs[:, -LAST:].mean(1)
        axes.set(title=f"{model_type}, {training}", xlabel="step", ylabel="loss, mean of the seeds")
        axes.legend()
        gaps = ", ".join(f"{gap:+.2%}" for gap in ends[True] / ends[False] - 1)
        plain, ours = ends[False].mean(), ends[True].mean()
        rows.append([model_type, training, f"{plain:.4f}", f"{ours:.4f}", f"{ours / plain - 1:+.2%}", gaps])
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=90)
    return table(["Model", "Training", "bf16", "fp8", "Difference", "By seed"], rows)


def _pretrained_rows(steps: int) -> Iterator[Row]:
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text, return_tensors="pt").input_ids[0]
    data, held_out = batches(tokens, steps + 8, 2, 256, 0).split(steps)
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, use_kernels=False)
    model.to(DEVICE)

    @torch.no_grad()
    def held_out_loss(model: Any) -> str:
        return f"{statistics.mean(float(loss_on(model, batch)) for batch in held_out):.4f}"

    yield ["none", "", "", held_out_loss(model)]
    adapted = with_lora(copy.deepcopy(model).bfloat16(), **LORA)
    for (name, start, rate), fp8 in itertools.product(
        (("all weights", model, 5e-5), ("LoRA", adapted, 5e-4)), (False, True)
    ):
        result, losses = trained(start, data, rate, fp8)
        label = f"{name}, {'fp8' if fp8 else 'bf16'}"
        yield [label, f"{losses[0]:.4f}", f"{statistics.mean(losses[-10:]):.4f}", held_out_loss(result)]


def pretrained(steps: int) -> str:
    return table(
        ["Training", "First loss", "Last 10 losses", "Held-out loss, in bf16"], _pretrained_rows(steps)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_accuracy", description=__doc__)
    parser.add_argument("study", choices=("products", "curves", "pretrained"))
    parser.add_argument(
        "--steps", type=int, help="default: 500 for the curves, and 40 for the pretrained model"
    )
    parser.add_argument("--plot", type=Path, default=Path("outputs/fp8.png"), help="for the curves")
    options = parser.parse_args()
    studies = {
        "products": products,
        "curves": lambda: curves(options.steps or 500, options.plot),
        "pretrained": lambda: pretrained(options.steps or 40),
    }
    print(studies[options.study]())


if __name__ == "__main__":
    main()
