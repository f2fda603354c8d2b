"""Names a part that kernelgraft would not find by itself, and verifies a small model that has it."""

from toolkit.interpreter import interpret_kernels_without_gpu

# This must come before the imports below, which import Triton.
if __name__ == "__main__":
    interpret_kernels_without_gpu()

import torch
from transformers import Olmo2Config, Olmo2ForCausalLM

import kernelgraft
from kernelgraft.extend import add_architecture


class UnitScale(torch.nn.Module):
    """An RMSNorm, though its name does not say so."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


def main() -> None:
    add_architecture("olmo2", rms_norm=UnitScale, causal_lm=Olmo2ForCausalLM)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Olmo2Config(vocab_size=500, eos_token_id=2, **sizes)
    model = Olmo2ForCausalLM(config)
    model.model.norm = UnitScale(config.hidden_size)
    model.to(torch.accelerator.current_accelerator(True) or "cpu")
    print(kernelgraft.apply_kernels(model, strict=True))

    tokens = torch.randint(config.vocab_size, (2, 24))
    verdict = kernelgraft.verify(model, {"input_ids": tokens, "labels": tokens})
    print(verdict)
    if not verdict:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
