"""Compiles every op for hardware that is not here, and prints what each kernel needs as JSON.

    python -m support.ahead_of_time sm_90 [--slow]

It needs a process of its own, because the interpreter cannot be turned off again. For `ascend` it stops at
Triton's hardware-independent IR, since the rest takes Huawei's toolkit.
"""

import functools
import itertools
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from kernelgraft.kernels.ops.attention import paged
from kernelgraft.kernels.ops.attention.api import packed_attention
from kernelgraft.kernels.ops.attention.layout import HOPPER
from kernelgraft.kernels.ops.experts import layout as experts_layout
from kernelgraft.kernels.ops.linear import casts, epilogue, few_rows, four_bit, fp8
from kernelgraft.kernels.ops.linear.api import linear_group
from kernelgraft.kernels.ops.linear.parts import Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.ops.norm.api import norm_with_amax
from kernelgraft.kernels.runtime import device
from support import DTYPES, SMALL_NPU, T4
from support.accuracy import evaluate
from support.descriptors import lost_descriptors
from support.live_tiles import peak_bytes
from support.ops import MAIN_OPS, Draw, attention, decoding, experts, linear
from support.ops.serving import FP8, our_serving, serving_inputs
from support.pipelines import overwritten_operands


def nvidia(capability, cores, shared_kib):
    return GPUTarget("cuda", capability, 32), device.nvidia(capability, cores, shared_kib * 1024)


# Triton's target, and the device's limits.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), T4),
    "sm_80": nvidia(80, 108, 163),
    "sm_86": nvidia(86, 84, 99),
    "sm_89": nvidia(89, 128, 99),
    "sm_90": nvidia(90, 132, 227),
    "sm_100": nvidia(100, 148, 227),
    "sm_120": nvidia(120, 170, 99),
    "gfx942": (GPUTarget("hip", "gfx942", 64), device.Device(304, 64, 64 * 1024, pipelines_chains=False)),
    "ascend": (GPUTarget("cuda", 80, 32), SMALL_NPU),
}
# Little shared memory, or the widest warps.
TIGHTEST = ("sm_75", "sm_86", "sm_89", "sm_120", "gfx942")
# Each target takes minutes, so CI has one. It also checks that a new token count compiles nothing.
QUICK = "sm_89"


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0


class Lowered(Exception):
    """Stops the compiler, with what the kernel needs."""


def _stop_at_the_ir(module, *_):
    raise Lowered({"bytes": peak_bytes(module), "multiplies": "tt.dot" in str(module)})


@functools.cache
def _needs(binary):
    threads = binary.metadata.num_warps * binary.metadata.warp_size
    lost = lost_descriptors(binary.asm["cubin"]) if "wgmma" in binary.asm.get("ptx", "") else []
    lost += overwritten_operands(binary.asm["ttgir"])
    needs = {"bytes": binary.metadata.shared, "threads": threads, "hash": binary.hash, "miscompiled": lost}
    on_tensor_cores = re.search(r"mma\.|v_mfma", binary.asm.get("ptx") or binary.asm["amdgcn"])
    slow_dots = "tt.dot" in binary.asm["ttir"] and not on_tensor_cores
    needs["tensor_columns"] = getattr(binary.metadata, "tmem_size", None) or 0
    return needs | {"slow_dots": slow_dots, "fuses": binary.metadata.enable_fp_fusion}


def compile_instead_of_launching(name):
    """Returns a list that fills with a description of each launch."""
    target, device.assumed = TARGETS[name]
    triton.runtime.driver.set_active(AbsentDriver(target))
    for module in (device, casts, few_rows, four_bit, fp8, paged):
        module.has_kernels = lambda _: True
    launched, lowered, run = [], {}, JITFunction.run
    if name == "ascend":
        triton.knobs.compilation.always_compile = True
        CUDABackend.make_ttgir = staticmethod(_stop_at_the_ir)

    def compile_only(kernel, *arguments, **named):
        kinds = [getattr(argument, "dtype", type(argument)) for argument in arguments]
        key = kernel.fn, *kinds, *(named | {"grid": None}).items()
        try:
            needs = lowered.get(key) or _needs(run(kernel, *arguments, **named | {"warmup": True}))
        except Lowered as stop:
            needs = lowered[key] = stop.args[0]
        launched.append({"name": kernel.__name__, "programs": named["grid"][0], **needs})

    JITFunction.run = compile_only
    return launched


def attend_at_other_sizes():
    """Each row of attention's launch tables, without its options and with all of them."""
    for size, with_options in itertools.product(HOPPER, (False, True)):
        inputs = attention.attention_inputs(Draw(torch.bfloat16, width=size, device="cpu"), 8, 2, size)
        options = {"softcap": 2.0, "dropout": 0.1, "window": 4, "positions": inputs["seen_by"][0].clone()}
        evaluate(packed_attention, inputs | options if with_options else inputs)


def decode(slow, widest):
    """The kernels of a decoding step. Only the slow form tries each row of their launch tables."""
    for rows in (1, 64, 256) if slow else (256,):
        draw = Draw(torch.bfloat16, rows, 1, 512, "cpu")
        inputs = decoding.layer_inputs([(256, 512), (256, 512), (512, 256)], draw, (16, 16, 16))
        evaluate(decoding.our_mlp, decoding.in_four_bits(inputs, draw, coded=True))
        if slow:
            evaluate(decoding.our_mlp, inputs)
    for dtype, size in itertools.product(DTYPES[:2], (64, widest)) if slow else [(torch.bfloat16, 128)]:
        inputs = decoding.attention_inputs(Draw(dtype, 1, 40, size, "cpu"), 4, 1)
        evaluate(decoding.our_attention, inputs | {"softcap": 2.0, "window": 8})


def main(name, *flags):
    launched, slow = compile_instead_of_launching(name), "--slow" in flags

    def run(op, dtype=torch.bfloat16, **shape):
        evaluate(op.ours, op.inputs(Draw(dtype, device="cpu", **shape)))

    def serve(dtype, **shape):
        inputs = serving_inputs(Draw(torch.bfloat16, device="cpu", **shape))
        our_serving(**inputs, output_scale=torch.ones(()), output_dtype=dtype, update_residual=True)

    def adapt(rank, tokens, width=4096, outputs=256, dropout=0.0):
        x = torch.zeros(tokens, width, dtype=torch.bfloat16, requires_grad=True)
        a, b = (torch.zeros(shape, requires_grad=True) for shape in ((rank, width), (outputs, rank)))
        layer = Linear(Dense(x.new_zeros(outputs, width)), None, LoRA(a, b, 1.0, dropout))
        sum(linear_group(x, [layer] * 3)).sum().backward()

    def in_other_formats(tokens):
        draw = Draw(torch.bfloat16, 1, tokens, 512, "cpu")
        inputs = linear.layer_inputs([(256, 512), (256, 512), (512, 256)], draw, (16, 16, 16))
        evaluate(linear.our_mlp, linear.in_four_bits(inputs, draw))
        if device.assumed.multiplies_fp8:
            evaluate(linear.our_mlp, inputs | {"fp8": True})
            evaluate(linear.our_mlp, linear.in_four_bits(inputs, draw) | {"fp8": True})
            evaluate(
                linear.our_relu_squared_mlp,
                linear.layer_inputs([(512, 512)] * 2, draw, (0, 0)) | {"fp8": True},
            )
            norm_with_amax(inputs["x"], subtracts_mean=False, eps=1.0, zero_centered=False, output_dtype=None)
        if device.assumed.own_matmuls:
            x, weight = inputs["x"][0], inputs["weight0"]
            epilogue.output(x, weight, x.new_empty(tokens, 256))
            # The shortest sum that it takes.
            epilogue.output(x.new_empty(tokens, 72), x.new_empty(256, 72), x.new_empty(tokens, 256))

    recompiled = []
    in_other_formats(200)
    if name in (QUICK, "sm_90"):
        before = {launch["hash"] for launch in launched}
        for tokens in (1, 16, 1025):
            in_other_formats(tokens)
        recompiled += [launch["name"] for launch in launched if launch["hash"] not in before]
    for op in MAIN_OPS:
        # With so many tokens, a grid that follows the rows would exceed an NPU's cores.
        run(op, width=4096, **{"tokens": 200, "batch": 1} if name == "ascend" else {})
        if name in (QUICK, "sm_90"):
            before = {launch["hash"] for launch in launched}
            for tokens in (1, 16, 17, 1025):
                run(op, width=4096, batch=1, tokens=tokens)
            recompiled += [launch["name"] for launch in launched if launch["hash"] not in before]
        if not device.assumed.widens_bf16:
            # Such a card trains in float16.
            run(op, torch.float16, width=4096)
        tight = name in TIGHTEST
        if (tight or name == "ascend") if slow else (tight and not op.slow_in_float32):
            run(op, torch.float32, tokens=2, width=op.widest)
        if slow and name == "ascend":
            for width in (3, 128):
                run(op, torch.float32, width=width)
    # The widest rank needs the most memory.
    for rank in (16, 64) if slow or name == "ascend" else (16 if name == "sm_90" else 64,):
        for dropout in (0.0, 0.1):
            adapt(rank, 200 if name == "ascend" else 2, dropout=dropout)
    if slow or name == "sm_90":
        # Loops of one trip are compiled differently.
        for dropout in (0.0, 0.1):
            adapt(4, 2, width=48, outputs=128, dropout=dropout)
    if slow:
        attend_at_other_sizes()
    for op in experts.OTHER_FORMS if slow else ():
        for width in (48, 2688):
            run(op, torch.float16, width=width)
    # With three experts and three choices, an expert has a row for each token.
    for tokens in experts_layout.DECODING if slow else (1,):
        with torch.no_grad():
            experts.our_experts(
                **experts.experts_inputs(Draw(torch.bfloat16, 1, tokens, 512, "cpu"), inner=256)
            )
    # An NPU has no graphs, and so never decodes.
    decode(slow, 128 if name == "ascend" else paged.widest_head(torch.device("cpu")))
    forms = [(torch.bfloat16, 1, False), (torch.bfloat16, 64, True), (torch.float32, 1, False)]
    for dtype, tokens, transposed in forms if slow else forms[:1]:
        inputs = experts.four_bit_inputs(Draw(dtype, 1, tokens, 512, "cpu"), 256, transposed)
        with torch.no_grad():
            experts.our_experts(**inputs)
    for dtype in FP8 if slow else FP8[:1]:
        serve(dtype, width=4096)
    if slow:
        serve(FP8[0], width=40000)
    print(json.dumps({"launches": launched, "recompiled": recompiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
