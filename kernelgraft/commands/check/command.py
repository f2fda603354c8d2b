"""The steps of the check, what they print, and the exit status."""

import importlib.metadata
import platform
import sys
import traceback
import warnings
from typing import Any

import numpy
import torch
import triton
from torch import nn

from ... import __version__
from ...installation import release
from ...kernels.runtime.device import INTERPRETED, device_name, kernel_device
from ...kernels.runtime.launch import launch_counts
from ...models.api import apply_kernels
from ...patching.report import Report, report
from ...patching.table import NothingToSwap
from ...verify import verify
from ...verify.step import Step, not_finite
from .loading import BadModel, empty_model, read_config, shrunken_copy

VERIFIED, MISMATCH, BAD_MODEL, NOT_VERIFIED = range(4)
# More than one chunk of the delta rule, and no multiple of any tile.
BATCH, TOKENS = 2, 70

# Those that we need, that train with us, or that bring kernels of their own.
PACKAGES = (
    "torch", "triton", "triton-rocm", "triton-xpu", "triton-ascend", "torch_npu", "transformers",
    "accelerate", "numpy", "peft", "trl", "bitsandbytes", "deepspeed", "kernels", "liger-kernel", "fla-core",
    "causal-conv1d", "mamba-ssm",
)  # fmt: skip


def _say(text: object) -> None:
    # If a kernel crashes the process, what came before must be in the log.
    print(text, flush=True)


def _environment(device: torch.device) -> str:
    installed = [
        f"{name} {found.version}"
        for name in PACKAGES
        if (found := next(iter(importlib.metadata.distributions(name=name)), None))
    ]
    return (
        f"kernelgraft {__version__}, Python {platform.python_version()}, {platform.platform()}\n"
        f"packages: {', '.join(installed)}\n"
        f"device: {device_name(device)}{', with the kernels in the interpreter' if INTERPRETED else ''}"
    )


def _patch(model: nn.Module) -> Report:
    with warnings.catch_warnings():
        # The report says the same.
        warnings.filterwarnings("ignore", "kernelgraft left kernels out")
        apply_kernels(model)
    return report(model)


def _size(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters"


def _interpreter_is_broken() -> bool:
    return INTERPRETED and release(triton.__version__) == (3, 6) and release(numpy.__version__) >= (2, 4)


def _random_batch(model: Any) -> dict[str, torch.Tensor]:
    """Tokens, and for a language model labels, of which the first few are ignored."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(1, vocabulary, (BATCH, TOKENS), generator=torch.Generator().manual_seed(0))
    if model.get_output_embeddings() is None:
        return {"input_ids": tokens}
    return {"input_ids": tokens, "labels": torch.where(torch.arange(TOKENS) < 5, -100, tokens)}


def _runs_unpatched(small: nn.Module, batch: dict[str, torch.Tensor]) -> bool:
    try:
        step = Step(small, batch)
        with step.on_aliases():
            if broken := not_finite(step()):
                raise ValueError(f"{broken[0]} is not finite")
    except Exception:
        traceback.print_exc()
        _say(
            "not verified: the copy fails before it is patched, with the error above. The config has a "
            "wrong value. If the real model runs, shrinking broke it: please report all of this output."
        )
        return False
    return True


def _say_what_is_not_covered(planned: Report, found: Report) -> None:
    """Print what the plan, which was made on `meta`, swaps and the small copy on this device does not."""
    fates = {(entry.switch, entry.module_class): entry.reason for entry in (*found.left, *found.swapped)}
    for entry in planned.swapped:
        if (entry.switch, entry.module_class) not in fates:
            _say(f"  it lacks {entry.module_class}, so {entry.switch} is not verified there")
        elif reason := fates[entry.switch, entry.module_class]:
            _say(
                f"  its {entry.module_class} is left alone, so {entry.switch} is not verified there: {reason}"
            )


def _verify_small(model: nn.Module, planned: Report, device: torch.device) -> int:
    if _interpreter_is_broken():
        _say("not verified: Triton 3.6's interpreter needs NumPy below 2.4")
        return NOT_VERIFIED
    small = shrunken_copy(model).to(device)
    _say(f"a shrunken copy with random weights, {_size(small)}:")
    batch = _random_batch(small)
    if not _runs_unpatched(small, batch):
        return NOT_VERIFIED
    _say_what_is_not_covered(planned, _patch(small))
    before, verdicts = launch_counts.copy(), []
    # The interpreter's arithmetic is float32 in any dtype, so a second run would show little.
    for dtype in (None,) if INTERPRETED else (None, torch.bfloat16):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            verdicts.append(verify(small, batch))
        _say(f"  {'float32' if dtype is None else 'bf16 autocast'}: {verdicts[-1]}")
    ran = sorted(name.removesuffix("_kernel") for name in launch_counts - before)
    _say(f"  kernels that ran: {', '.join(ran) or 'none, so nothing is verified'}")
    return MISMATCH if not all(verdicts) else VERIFIED if ran else NOT_VERIFIED


def _check(name: str) -> int:
    device = kernel_device() or torch.device("cpu")
    _say(_environment(device))
    config = read_config(name)
    model = empty_model(config)
    _say(f"model: {name}, of type {config.model_type}, {_size(model)}")
    if getattr(config, "quantization_config", None):
        _say("its weights are quantised, and what follows is for the model without that")
    planned = _patch(model)
    _say(f"\n{planned}\n")
    return _verify_small(model, planned, device)


def check(name: str) -> int:
    """Run the check and return its exit status. No error escapes, since Python's 1 means a mismatch."""
    try:
        return _check(name)
    except (BadModel, NothingToSwap) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_MODEL
    except Exception:
        traceback.print_exc()
        _say("not verified, because of the error above. Please report it with all of this output.")
        return NOT_VERIFIED
