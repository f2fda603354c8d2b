"""Trains a small language model with hyper-connections twice: on our kernels, and in plain PyTorch.

    python examples/train_mhc.py
    python examples/train_mhc.py --width 1024 --layers 8 --sequence-length 1024 --steps 100

The model is in toolkit/mhc_model.py.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from toolkit.interpreter import describe_device, interpret_kernels_without_gpu
from toolkit.options import at_least

# This must come before the imports below, which import Triton.
if __name__ == "__main__":
    interpret_kernels_without_gpu()

import torch
from toolkit.builtin_text import builtin_documents
from toolkit.comparison import report_comparison
from toolkit.mhc_model import HEAD_SIZE, LanguageModel, PlainSite
from toolkit.monitoring import Meter
from tqdm import trange

from kernelgraft.kernels import MHCSite
from kernelgraft.kernels.ops.mhc.site import MAX_STREAMS


def parse_options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"width": 64, "layers": 1, "streams": 4, "steps": 30, "batch-size": 4, "sequence-length": 32}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=at_least(1), default=default, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="outputs/mhc", help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.width % HEAD_SIZE or options.streams > MAX_STREAMS or options.sequence_length < 2:
        parser.error(f"use a --width that {HEAD_SIZE} divides, --streams up to {MAX_STREAMS}, and 2+ tokens")
    return options


def train(site: type[MHCSite], text: torch.Tensor, options: argparse.Namespace) -> Meter:
    meter, length = Meter(options.steps), options.sequence_length
    bf16 = text.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    torch.manual_seed(0)
    model = LanguageModel(site, 256, options.width, options.layers, length, options.streams).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / options.width)
    windows = text.unfold(0, length, 1)
    for step in trange(options.steps, desc=site.__name__):
        tokens = windows[torch.randint(len(windows), (options.batch_size,))]
        with torch.autocast(text.device.type, torch.bfloat16, enabled=bf16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        meter.step(loss.item(), step * tokens.numel())
    return meter


def main(options: argparse.Namespace) -> None:
    print(f"Device: {describe_device()}")
    options.output.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list("\n".join(builtin_documents()).encode()), device=device)
    report_comparison(train(MHCSite, text, options), train(PlainSite, text, options), options.output)


if __name__ == "__main__":
    main(parse_options())
