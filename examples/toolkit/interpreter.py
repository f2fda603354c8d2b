"""Chooses how the kernels run. Triton reads the choice once, when it is first imported."""

import os

import torch


def interpret_kernels_without_gpu() -> None:
    """Call this before importing Transformers or kernelgraft. An explicit TRITON_INTERPRET wins."""
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def describe_device() -> str:
    from triton import knobs  # Not at the top: importing this module must leave the choice open.

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    if knobs.runtime.interpret:
        return f"{device}; the real kernels run in Triton's interpreter, which shows their results, not speed"
    if torch.cuda.is_available():
        return device
    return "CPU; the ops run their PyTorch reference (TRITON_INTERPRET=1 runs the real kernels, slowly)"
