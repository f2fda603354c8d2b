"""Real text that every machine has, and a plain training loop on it."""

import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelgraft.commands.bench.timing.training import training_device

DEVICE = training_device()


def python_source(*patterns: str) -> Tensor:
    """Files of the standard library, a token for each byte."""
    files = sorted(file for pattern in patterns for file in Path(sysconfig.get_path("stdlib")).glob(pattern))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


def batches(tokens: Tensor, steps: int, rows: int, length: int, seed: int) -> Tensor:
    pieces = tokens[: len(tokens) // length * length].view(-1, length)
    order = torch.randperm(max(len(pieces), steps * rows), generator=torch.Generator().manual_seed(seed))
    return pieces[order[: steps * rows] % len(pieces)].view(steps, rows, length).long().to(DEVICE)


def loss_on(model: Any, batch: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(batch, labels=batch, use_cache=False).loss


def train(model: Any, data: Tensor, rate: float) -> list[float]:
    """The losses under AdamW, with clipping and a warm-up."""
    from transformers import get_linear_schedule_with_warmup

    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(data) // 10, len(data))
    losses = []
    for batch in data:
        (loss := loss_on(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()
