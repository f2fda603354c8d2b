"""Compiles the table's ops for a GPU that is not here, and prints what each kernel needs as JSON.

    python -m support.ahead_of_time sm_90 [--slow]

It needs a process of its own, because the interpreter cannot be turned off again.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kernelgraft.kernels.runtime import device
from support.accuracy import evaluate
from support.ops import MAIN_OPS, Draw

# Triton's target, the core count, and the shared memory that one block may use.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 128, 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
}


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0


def compile_instead_of_launching(name):
    """Returns a dict that fills with the compiled kernels, by their hash."""
    target, cores, shared_bytes = TARGETS[name]
    triton.runtime.driver.set_active(AbsentDriver(target))
    device.assumed = device.Device(cores, target.warp_size, shared_bytes)
    device.has_kernels = lambda _: True
    compiled, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, **named):
        binary = run(kernel, *arguments, **named | {"warmup": True})
        compiled[binary.hash] = binary

    JITFunction.run = compile_only
    return compiled


def main(name, *flags):
    compiled = compile_instead_of_launching(name)

    def run(op, dtype=torch.bfloat16, **shape):
        evaluate(op.ours, op.inputs(Draw(dtype, device="cpu", **shape)))

    recompiled = []
    for op in MAIN_OPS:
        run(op, width=4096)
        if name == "sm_90":
            before = set(compiled)
            for tokens in (1, 16, 17, 1025):
                run(op, width=4096, batch=1, tokens=tokens)
            recompiled += [compiled[key].name for key in compiled.keys() - before]
        # The tightest limits: the least shared memory, and the widest warps.
        if name in ("sm_89", "gfx942") and ("--slow" in flags or not op.slow_in_float32):
            run(op, torch.float32, tokens=2, width=op.widest)

    kernels = [
        {"name": k.name, "shared": k.metadata.shared, "threads": k.metadata.num_warps * k.metadata.warp_size}
        for k in compiled.values()
    ]
    print(json.dumps({"kernels": kernels, "recompiled": recompiled, "limit": TARGETS[name][2]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
