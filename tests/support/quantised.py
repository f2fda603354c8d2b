"""Models with bitsandbytes' 4-bit weights."""

import tempfile

import pytest
import torch
import transformers

from support import DEVICE
from support.models import NO_LORA


def four_bit_config(row, precision=torch.float32, kind="nf4", coded_scales=True, skipped=(), **more):
    pytest.importorskip("bitsandbytes")
    # A grouped layer is no plain matmul, and bitsandbytes would turn it into one.
    skipped = ["lm_head", *skipped, *(f".*{name}" for name in NO_LORA.get(row.model_type, ()))]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=coded_scales,
        bnb_4bit_compute_dtype=precision, llm_int8_skip_modules=skipped, **more,
    )  # fmt: skip


def in_4_bits(row, model, *args, **kwargs):
    """Give it widths of whole blocks of 64, as real models have."""
    quantization = four_bit_config(row, *args, **kwargs)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = row.auto.from_pretrained(folder, quantization_config=quantization, device_map={"": DEVICE})
    assert any(type(module).__name__ == "Linear4bit" for module in loaded.modules())
    return loaded.train()
