"""python -m benchmarks.break_even: times layers with and without CUDA graphs, to tune `BREAK_EVEN`.

A row is a kind of training and a token count. `work` is the tokens times a layer's weights, in the table's
unit. The table holds the most work at which a replay gains 5% with checkpointing, and 20% without, where the
pool adds about a tenth to the memory of a job that is this large.
"""

import itertools
import statistics
import time
from typing import Any
from unittest import mock

import torch

import kernelgraft
from kernelgraft.step.graphs import threshold
from kernelgraft.step.state import state_of

from .jobs import LORA
from .models import LLAMA_1B, LLAMA_8B, random_model, with_lora
from .rehearsal import release

# With so small a vocabulary, a step is its layers.
MODELS = {
    "llama-1b": (LLAMA_1B | {"num_hidden_layers": 8, "vocab_size": 1024}, (4, 8, 12, 16, 24, 32)),
    "llama-8b": (LLAMA_8B | {"num_hidden_layers": 6, "vocab_size": 1024}, (2, 3, 4, 6, 8, 12)),
}
ROW_LENGTH = 512
WARM_UP, TIMED = 2, 5


def _step_ms(model: Any, rows: int) -> float:
    tokens = torch.randint(model.config.vocab_size, (rows, ROW_LENGTH), device="cuda")
    times = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP:])


def _sweep(name: str, adapted: bool, checkpointed: bool, cuda_graphs: bool) -> tuple[int, list[float]]:
    """A layer's weights, and a step's time at each count of rows."""
    config, counts = MODELS[name]
    model = random_model("llama", config)
    decoder = model.model
    if checkpointed:
        model.gradient_checkpointing_enable()
    if adapted:
        model = with_lora(model, **LORA)
    kernelgraft.apply_kernels(model, cuda_graphs=cuda_graphs)
    times = [_step_ms(model, rows) for rows in counts]
    if cuda_graphs and state_of(decoder).total("replayed") < TIMED * len(counts):
        raise SystemExit(f"error: some steps were not replayed\n{kernelgraft.report(model)}")
    return sum(p.numel() for p in decoder.layers[0].parameters()), times


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: this needs a GPU")
    print("model     adapters  checkpointing  tokens     work  plain ms  replayed ms  gain")
    for name, (adapted, checkpointed) in itertools.product(MODELS, threshold.BREAK_EVEN):
        weights, plain = _sweep(name, adapted, checkpointed, cuda_graphs=False)
        with mock.patch.dict(threshold.BREAK_EVEN, {(adapted, checkpointed): 1e30}):
            _, replayed = _sweep(name, adapted, checkpointed, cuda_graphs=True)
        release()
        for rows, before, after in zip(MODELS[name][1], plain, replayed, strict=True):
            tokens = rows * ROW_LENGTH
            print(
                f"{name:9} {adapted!s:9} {checkpointed!s:13} {tokens:7} {tokens * weights:8.1e} "
                f"{before:9.1f} {after:12.1f} {before / after:5.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
