"""Measures a run, and shows its progress."""

import gc
import resource
import time
from typing import Any

import torch
from transformers import ProgressCallback

# The first step compiles the kernels, and the second is the first with the optimizer's state allocated.
WARM_UP_STEPS = 2


class Meter:
    """A run's losses, speed and peak memory. Make one just before each run of `steps` steps."""

    def __init__(self, steps: int) -> None:
        self.losses: list[float] = []
        self.tokens_per_second: float | None = None
        self.peak_memory_bytes, self.memory_kind = 0, "GPU" if torch.cuda.is_available() else "process"
        self._warm_up, self._start = max(min(WARM_UP_STEPS, steps - 1), 1), (0.0, 0)
        # A finished Trainer sits in reference cycles, which would keep its model in this run's peak.
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def step(self, loss: float, tokens_seen: int) -> None:
        """Records a step. Reading its loss has already waited for the GPU."""
        self.losses.append(loss)
        if len(self.losses) <= self._warm_up:
            self._start = time.perf_counter(), tokens_seen
        else:
            self.tokens_per_second = (tokens_seen - self._start[1]) / (time.perf_counter() - self._start[0])
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # Unlike the allocated memory, the reserved includes the pool of the CUDA graphs.
        self.peak_memory_bytes = torch.cuda.max_memory_reserved() if self.memory_kind == "GPU" else resident

    def __str__(self) -> str:
        speed = (
            f"{self.tokens_per_second:,.0f} tokens/s" if self.tokens_per_second else "too few steps to time"
        )
        memory = f"peak {self.memory_kind} memory {self.peak_memory_bytes / 2**20:,.0f} MiB"
        return f"loss {self.losses[0]:.4f} -> {self.losses[-1]:.4f}, {speed}, {memory}"


class LossBar(ProgressCallback):
    """Feeds a meter, and shows the loss in the bar, where Trainer's own would print a line for every step."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self.meter = meter

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.meter.step(logs["loss"], state.num_input_tokens_seen)
            if self.training_bar is not None:
                self.training_bar.set_postfix(loss=f"{logs['loss']:.4f}", refresh=False)
