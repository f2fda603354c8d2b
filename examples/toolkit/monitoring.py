"""Trainer callbacks that show progress and measure a run."""

import gc
import resource
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# The first step compiles the kernels, and the second is the first with the optimizer's state allocated.
WARM_UP_STEPS = 2


@dataclass
class Measurements:
    losses: list[float] = field(default_factory=list)
    tokens_per_second: float | None = None
    peak_memory_bytes: int = 0
    memory_kind: str = ""

    def __str__(self) -> str:
        speed = "too few steps to time"
        if self.tokens_per_second is not None:
            speed = f"{self.tokens_per_second:,.0f} tokens/s"
        memory = f"peak {self.memory_kind} memory {self.peak_memory_bytes / 2**20:,.0f} MiB"
        return f"loss {self.losses[0]:.4f} -> {self.losses[-1]:.4f}, {speed}, {memory}"


class Meter(TrainerCallback):
    """Needs `logging_steps=1` and `include_num_input_tokens_seen="non_padding"`."""

    def __init__(self) -> None:
        self.measurements = Measurements()
        self._start: tuple[float, int] | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now, tokens = time.perf_counter(), state.num_input_tokens_seen
        if self._start is not None:
            start_time, start_tokens = self._start
            self.measurements.tokens_per_second = (tokens - start_tokens) / (now - start_time)
        elif state.global_step >= min(WARM_UP_STEPS, state.max_steps - 1):
            self._start = now, tokens

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        result = self.measurements
        result.losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        result.peak_memory_bytes, result.memory_kind = peak_memory()


def peak_memory() -> tuple[int, str]:
    if torch.cuda.is_available():
        # Unlike the allocated memory, this includes the pool of the CUDA graphs.
        return torch.cuda.max_memory_reserved(), "GPU"
    peak_kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_kibibytes * 1024, "process"


class LossBar(ProgressCallback):
    """Shows the loss in the progress bar, where Trainer's own bar would print a line for every step."""

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: Any,
    ) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=f"{logs['loss']:.4f}", refresh=False)


def release_memory() -> None:
    """A finished Trainer sits in reference cycles, which would keep its model in the next run's peak."""
    gc.collect()
    torch.cuda.empty_cache()
