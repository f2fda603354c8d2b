"""Adds OLMo 2, which kernelgraft does not know, and verifies a small one.

python examples/add_architecture.py
"""

from toolkit.interpreter import interpret_kernels_without_gpu

# This must come before the imports below, which import Triton.
if __name__ == "__main__":
    interpret_kernels_without_gpu()

import torch
from transformers.models.olmo2 import modeling_olmo2 as olmo2

import kernelgraft
from kernelgraft.extend import add_architecture


def main() -> None:
    add_architecture(
        "olmo2",
        rms_norm=olmo2.Olmo2RMSNorm,
        swiglu_mlp=olmo2.Olmo2MLP,
        attention=olmo2.Olmo2Attention,
        causal_lm=olmo2.Olmo2ForCausalLM,
    )

    torch.manual_seed(0)
    config = olmo2.Olmo2Config(
        vocab_size=500, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2,
        eos_token_id=2,
    )  # fmt: skip
    model = olmo2.Olmo2ForCausalLM(config).to(torch.accelerator.current_accelerator(True) or "cpu")
    print(kernelgraft.apply_kernels(model, strict=True))

    tokens = torch.randint(config.vocab_size, (2, 24))
    verdict = kernelgraft.verify(model, {"input_ids": tokens, "labels": tokens})
    print(verdict)
    if not verdict:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
