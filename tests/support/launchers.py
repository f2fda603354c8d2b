"""Starts ops' kernels both ways, with Triton's real launcher, and compares what a stand-in driver receives.

    python -m support.launchers FOLDER

It prints the number of launches that it compared. Like `ahead_of_time`, it needs a process of its own.
"""

import ctypes
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

from kernelgraft.kernels.ops.linear import epilogue
from kernelgraft.kernels.runtime import device, triton_private
from support.accuracy import evaluate
from support.ahead_of_time import TARGETS
from support.ops import MAIN_OPS, Draw

# Between them they pass tensors, None, integers, floats, tuples of tensors and of floats, and a named tuple.
OPS = ("rms_norm", "rope", "loss", "linear_group", "mamba2_scan")
STREAM = 0x57
# The start of CUlaunchConfig: the grid, the block, the shared memory, padding, and the stream.
CONFIG = ctypes.c_uint32 * 10
ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.POINTER(CONFIG), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))


def load_stand_in(folder):
    source = Path(__file__).with_name("absent_libcuda.c").read_text()
    theirs = "".join(Path(nvidia.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    names = {name + version for name in re.findall(r"\bcu[A-Z]\w+", theirs) for version in ("", "_v2")}
    source += "".join(f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in source)
    path = Path(folder, "libcuda.so.1")
    build = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    os.environ |= {"TRITON_LIBCUDA_PATH": str(folder), "TRITON_CACHE_DIR": str(Path(folder, "cache"))}
    return ctypes.CDLL(str(path))


def parameter_sizes(ptx):
    declared = re.search(r"(?s)\.entry \w+\((.*?)\)", ptx)[1]
    found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+).*?(?:\[(\d+)\])?,?\n", declared)
    assert len(found) == declared.count(".param")
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def use_absent_gpu():
    (target, device.assumed), handles = TARGETS["sm_90"], itertools.count(1)
    driver = nvidia.CudaDriver()
    driver.get_current_target, driver.get_current_device = lambda: target, lambda: 0
    driver.get_current_stream = triton_private.current_cuda_stream = lambda index: STREAM
    driver.utils.get_device_properties = lambda index: {"max_shared_mem": device.assumed.shared_bytes}
    driver.utils.load_binary = lambda *_: (1, next(handles), 0, 0, 1024)
    triton.runtime.driver.set_active(driver)
    # As a tensor on the CPU gives it.
    triton_private.current_cuda_device = lambda: -1
    device.has_kernels = lambda _: True


def main(folder):
    library, received, sizes, compared = load_stand_in(folder), [], [], []

    @ON_LAUNCH
    def record(config, function, parameters):
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
        received.append((config.contents[:7], config.contents[8:], function, values))

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    use_absent_gpu()
    start, triton_private.STARTS_DIRECTLY = triton_private.start, True

    def both_ways(kernel, programs, warps, arguments, named):
        options = named | {"num_warps": warps} | triton_private.compiler_options()
        sizes[:] = parameter_sizes(kernel.warmup(*arguments, grid=(programs,), **options).asm["ptx"])
        received.clear()
        kernel[programs,](*arguments, **options)
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            assert start(kernel, programs, warps, arguments, named)
            with mock.patch.object(JITFunction, "run", side_effect=AssertionError("it was dispatched again")):
                assert start(kernel, programs, warps, arguments, named)
        public, *ours = received
        assert ours == [public] * 2 and public[1] == [STREAM, 0], (kernel.__name__, received)
        compared.append(kernel.__name__)
        return True

    triton_private.start = both_ways
    for op in (op for op in MAIN_OPS if op.name in OPS):
        for tokens, shift in ((9, 0), (1, 0), (16, 0), (9, 1)):
            inputs = op.inputs(Draw(torch.bfloat16, 1, tokens, device="cpu"))
            name, x = next(iter(inputs.items()))
            moved = x.new_zeros(x.numel() + 1)[shift:].as_strided(x.shape, x.stride())
            evaluate(op.ours, inputs | {name: moved.requires_grad_()})
    # It passes descriptors.
    epilogue.output(*(torch.zeros(256, 256, dtype=torch.bfloat16) for _ in range(3)))
    print(len(compared))


if __name__ == "__main__":
    main(*sys.argv[1:])
