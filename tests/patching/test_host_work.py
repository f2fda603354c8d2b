"""A step at a small batch waits for Python. Frames count that work alike on every run, and need no GPU."""

import contextlib
import sys
from collections import Counter

import pytest
import torch
from support import DEVICE, launches
from support.models import LLAMA, with_lora

from kernelgraft import apply_kernels

# A launch's frames inside these are the interpreter's on a CPU, and not ours anywhere. Without them, a launch
# has as many frames on a CPU as on a GPU.
UNCOUNTED = ("triton", "numpy")


@contextlib.contextmanager
def frames():
    counted, entered = Counter(), []

    def note(frame, event, _):
        if entered:
            if event == "return" and frame is entered[0]:
                entered.clear()
        elif event == "call":
            if frame.f_globals.get("__name__", "").startswith(UNCOUNTED):
                entered.append(frame)
            else:
                counted[f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"] += 1

    sys.setprofile(note)
    try:
        yield counted
    finally:
        sys.setprofile(None)


def frames_of_a_layer(dropout):
    model = with_lora(LLAMA.build(dtype=torch.bfloat16, **LLAMA.shallow), lora_dropout=dropout)
    apply_kernels(model, strict=True)
    decoder = model.get_base_model().model
    x = torch.randn(2, 8, model.config.hidden_size, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    tables = decoder.rotary_emb(x, torch.arange(8, device=DEVICE)[None])
    layer, dy = decoder.layers[0], torch.ones_like(x)
    # The first pass recognises the parts and compiles the kernels.
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16), frames() as forward:
            y = layer(x, position_embeddings=tables)
        with launches() as launched, torch.autograd.set_multithreading_enabled(False), frames() as backward:
            y.backward(dy)
    assert launched["lora_down_gradient"] == 4
    return forward, backward


@pytest.mark.parametrize(("dropout", "most"), [(0.0, (430, 230)), (0.05, (440, 230))])
def test_the_frames_of_a_llama_layer_with_lora(dropout, most):
    for counted, allowed in zip(frames_of_a_layer(dropout), most, strict=True):
        assert counted.total() <= allowed, counted.most_common()
