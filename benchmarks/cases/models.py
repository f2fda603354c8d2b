"""Whole models: one forward and backward pass with bf16 weights under autocast, on random tokens."""

import contextlib
import sys
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import kernelgraft
from kernelgraft.graft.rebind import plain_function
from kernelgraft.swaps.mixers.delta_net import DeltaNetSwap
from kernelgraft.swaps.mixers.kda import KDASwap

from ..case import OURS, Step
from ..models import (
    DEEPSEEK_V4,
    GLM5_NEXT,
    LLAMA_1B,
    NEMOTRON,
    NEMOTRON_H,
    QWEN3_NEXT,
    apply_compile,
    apply_liger,
    random_model,
    with_lora,
)


@dataclass(frozen=True)
class ModelCase:
    name: str
    model_type: str
    batch: tuple[int, int]
    config: dict[str, Any]
    lora: bool = False
    lora_dropout: float = 0.0
    checkpointing: bool = False
    # The share of each sequence, from its start, whose labels are ignored.
    masked: float = 0.0
    contenders: tuple[str, ...] = (OURS, "eager", "compile", "Liger")
    # Changes to the config that keep every kind of layer, for a rehearsal.
    shallow: dict[str, Any] = field(default_factory=lambda: {"num_hidden_layers": 2})
    by_wall_time: bool = True

    def floor_ms(self, copy_rate: float, matmul_rate: float) -> None:
        return None

    @contextlib.contextmanager
    def prepared(self, contender: str, *, rehearsal: bool = False) -> Iterator[Step]:
        model = random_model(self.model_type, self.config | (self.shallow if rehearsal else {}))
        tokens = torch.randint(model.config.get_text_config().vocab_size, self.batch, device="cuda")
        labels = tokens.clone()
        labels[:, : round(self.masked * self.batch[1])] = -100
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with names_restored(vars(sys.modules[type(model).__module__])):
            if contender == OURS:
                # The jobs time the graphs. Here their pool would hide from the allocated memory.
                kernelgraft.apply_kernels(model, strict=True, cuda_graphs=False)
            elif contender == "Liger":
                apply_liger(model)
            elif contender == "compile":
                apply_compile(model)
            if self.lora:
                model = with_lora(model, r=16, lora_dropout=self.lora_dropout, target_modules="all-linear")

            def step() -> torch.Tensor:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=tokens, labels=labels).loss
                loss.backward()
                model.zero_grad(set_to_none=True)
                return loss.detach()

            yield step


@contextlib.contextmanager
def names_restored(namespace: dict[str, Any]) -> Iterator[None]:
    """Liger replaces names and activations in Transformers' module. The next contender must not see them."""
    before = dict(namespace)
    namespace["ACT2FN"] = ChainMap({}, before["ACT2FN"])
    # Transformers would send these to FLA, whose backward pass refuses to run on Hopper with some Tritons.
    helpers = {*DeltaNetSwap.helpers, *KDASwap.helpers} & before.keys()
    namespace.update({name: plain_function(before[name]) for name in helpers})
    try:
        yield
    finally:
        namespace.update(before)


# These layers take minutes to compile.
WITHOUT_COMPILE = (OURS, "eager", "Liger")

CASES = [
    ModelCase("model llama-1b", "llama", (4, 2048), LLAMA_1B),
    ModelCase("model llama-1b LoRA", "llama", (4, 2048), LLAMA_1B, lora=True),
    ModelCase("model llama-1b LoRA, dropout", "llama", (4, 2048), LLAMA_1B, lora=True, lora_dropout=0.05),
    ModelCase(
        "model llama-1b LoRA, checkpointing, 70% masked", "llama", (4, 2048), LLAMA_1B,
        lora=True, checkpointing=True, masked=0.7,
    ),
    ModelCase("model llama-1b, 1 x 512", "llama", (1, 512), LLAMA_1B),
    ModelCase("model nemotron", "nemotron", (4, 2048), NEMOTRON),
    ModelCase(
        "model qwen3-next", "qwen3_next", (4, 2048), QWEN3_NEXT, contenders=WITHOUT_COMPILE, shallow={}
    ),
    ModelCase(
        "model deepseek-v4", "deepseek_v4", (4, 1024), DEEPSEEK_V4, contenders=WITHOUT_COMPILE, shallow={}
    ),
    ModelCase(
        "model nemotron-h", "nemotron_h", (1, 2048), NEMOTRON_H, contenders=(OURS, "eager"), shallow={}
    ),
    ModelCase("model glm5-next", "glm5_next", (1, 1024), GLM5_NEXT, contenders=(OURS, "eager"), shallow={}),
]  # fmt: skip
