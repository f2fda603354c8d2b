"""The longest row that QLoRA trains, for models against cards. A cap on the allocator stands for a card."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kernelgraft
from kernelgraft.commands.bench.timing.training import drawn_in_nf4
from kernelgraft.kernels.runtime.device import cap_memory
from kernelgraft.patching.quantizer import quantising_experts

from ..case import OURS
from ..jobs import ATTENTION_LORA, LARGE, LORA, SMALL, WHOLE_GPT_OSS, WHOLE_MOE
from ..jobs.contenders import Contender
from ..jobs.job import Model
from ..jobs.tasks import Tell
from ..jobs.worker import workers
from ..models import QWEN3_14B, QWEN3_32B, config_of, with_lora
from ..rehearsal import release

# By a card's size in GB, the GiB that PyTorch may take. The rest is for CUDA's context and a display.
CAPS = {8: 7.5, 12: 11, 16: 15, 24: 22, 80: 76}
LENGTHS = [1024 * n for n in (128, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1)]
TIMEOUT = 400


class Entry(NamedTuple):
    model: Model
    lora: dict[str, Any]
    # The smallest card that has room for its weights.
    first_card: int
    # Beyond this, a step takes a minute or so.
    most_length: int = 32768


# Nothing is timed, so those of one list share the GPU.
TURNS = (
    [
        Entry(SMALL, LORA, 8),
        Entry(Model("qwen3-14b", "qwen3", QWEN3_14B), LORA, 12),
        Entry(WHOLE_GPT_OSS, ATTENTION_LORA, 16),
    ],
    [Entry(WHOLE_MOE, ATTENTION_LORA, 24), Entry(Model("qwen3-32b", "qwen3", QWEN3_32B), LORA, 24)],
    [Entry(LARGE, LORA, 8, most_length=131072)],
)


def _trains(model: Any, optimizer: torch.optim.Optimizer, length: int) -> bool:
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    try:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
    except torch.OutOfMemoryError:
        return False
    finally:
        optimizer.zero_grad()
    if not loss.isfinite():
        raise RuntimeError(f"the loss of a row of {length} tokens is {loss}")
    return True


def measure(tell: Tell, entry: Entry) -> None:
    """Loads the model under its first card's cap, and then lifts the cap card by card."""
    cap_memory(CAPS[entry.first_card])
    config = config_of(
        entry.model.model_type, entry.model.config | {"max_position_embeddings": entry.most_length}
    )
    with quantising_experts():
        model = drawn_in_nf4(config)
    model.gradient_checkpointing_enable()
    model = with_lora(model, **entry.lora)
    kernelgraft.apply_kernels(model)
    tell({"weights_gib": torch.cuda.memory_allocated() / 2**30, "most_length": entry.most_length})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    found, longest = {}, 0
    for card in (card for card in CAPS if card >= entry.first_card):
        cap_memory(CAPS[card])
        # A short step comes first, to give the optimizer its state.
        if longest or _trains(model, optimizer, LENGTHS[-1] // 2):
            for length in (length for length in LENGTHS if longest < length <= entry.most_length):
                release()
                if _trains(model, optimizer, length):
                    longest = length
                    break
        found[str(card)] = longest
        tell({"longest": found})


def longest_rows() -> dict[str, dict[str, Any]]:
    found = {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        workers(Path(folder), TIMEOUT) as start,
    ):
        for entries in TURNS:
            with ThreadPoolExecutor(len(entries)) as pool:
                runs = [pool.submit(start(Contender(OURS, OURS)).run, measure, entry) for entry in entries]
            found |= {entry.model.name: run.result() for entry, run in zip(entries, runs, strict=True)}
    return found
