"""The table of architectures that drives the patching and convergence checks. A new model is a new row."""

from dataclasses import dataclass, field

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from support import DEVICE

VOCABULARY = 131
PAD = 130
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention, and so RoPE, has an effect.
    "initializer_range": 0.1,
}


@dataclass(frozen=True)
class Model:
    model_type: str
    family: str
    # The launches of the forward kernels in one training step, and the other kernels that it must launch.
    forward: dict[str, int]
    backward: tuple[str, ...]
    config: dict = field(default_factory=dict)
    # The fewest layers that hold every kernel, for the long runs.
    shallow: dict = field(default_factory=lambda: {"num_hidden_layers": 1})

    def __repr__(self):
        return self.model_type

    def make_config(self, **changes):
        if self.model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"Transformers {transformers.__version__} has no {self.model_type}")
        return AutoConfig.for_model(self.model_type, **TINY | self.config | changes)

    def build(self, auto=AutoModelForCausalLM, dtype=torch.float32, lora=False, **changes):
        """The same weights on every call. None is a plain zero or one, which would hide a wrong formula."""
        torch.manual_seed(0)
        model = auto.from_config(self.make_config(**changes))
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model = model.to(DEVICE, dtype).train()
        return with_lora(model) if lora else model

    def assert_kernels_ran(self, launched):
        assert set(launched) >= {*self.forward, *self.backward}


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **options}
    # PEFT's default makes B zero, and so every gradient of A.
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **options))


LLAMA = Model(
    "llama",
    "llama",
    {"norm_forward": 5, "swiglu_forward": 2, "rope": 2, "cross_entropy": 1},
    ("norm_backward", "swiglu_backward"),
)
NEMOTRON = Model(
    "nemotron",
    "nemotron",
    {"norm_forward": 5, "relu_squared_forward": 2, "rope": 2, "cross_entropy": 1},
    ("norm_backward", "relu_squared_backward"),
)
MODELS = [LLAMA, NEMOTRON]

every_model = pytest.mark.parametrize("row", MODELS, ids=repr)
