"""Without the hardware, the kernels are still compiled for it and checked against its limits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ON_GPU, SMALL_NPU
from support.ahead_of_time import QUICK, TARGETS, TIGHTEST
from support.models import slow_unless

import kernelgraft
from kernelgraft.kernels.ops.linear import kernels as lora_kernels

# These take rows wider than a block, as float32 is compiled with.
ONLY_FOR_WIDE_ROWS = {"norm_wide_statistics_kernel", "norm_wide_gradient_means_kernel"}
NEED_A_FEATURE = {
    "multiplies_fp8": ("amax_kernel", "fp8_cast_kernel"),
    "own_matmuls": ("relu_squared_matmul_kernel",),
    "fast_dots": [name for name in vars(lora_kernels) if name.endswith("_kernel")]
    + ["few_rows_matmul_kernel", "few_rows_sum_kernel"],
}


def compiled_for(target, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    # As in Triton 3.10.
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"
    flags = ["--slow"] * pytestconfig.getoption("slow")
    command = [sys.executable, "-m", "support.ahead_of_time", target, *flags]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout.splitlines()[-1])
    launched, kernels = {launch["name"] for launch in found["launches"]}, kernels_in_the_package()
    assert launched <= kernels, "a kernel's name must end in _kernel"
    limits = TARGETS[target][1]
    unused = {
        name for feature, names in NEED_A_FEATURE.items() if not getattr(limits, feature) for name in names
    }
    assert kernels - launched <= unused | (set() if target in TIGHTEST else ONLY_FOR_WIDE_ROWS)
    return found


def kernels_in_the_package():
    """The other `@triton.jit` functions are called by a kernel, or handed to one."""
    sources = (path.read_text() for path in Path(kernelgraft.__file__).parent.rglob("*.py"))
    names = (name for source in sources for name in re.findall(r"(?s)@triton\.jit.*?\ndef (\w+)\(", source))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.skipif(ON_GPU, reason="the other tests compile for the GPU that is here")
@pytest.mark.parametrize("target", [slow_unless(name == QUICK, name) for name in TARGETS if name != "ascend"])
@pytest.mark.longest
def test_every_kernel_compiles_once_and_fits(target, pytestconfig):
    found, limits = compiled_for(target, pytestconfig), TARGETS[target][1]
    too_large = [k for k in found["launches"] if k["bytes"] > limits.shared_bytes or k["threads"] > 1024]
    assert too_large == []
    assert [k for k in found["launches"] if k["tensor_columns"] > 512] == []
    assert found["recompiled"] == []
    assert [k for k in found["launches"] if k["miscompiled"]] == []
    assert [k for k in found["launches"] if not k["fuses"]] == []
    assert any(k["slow_dots"] for k in found["launches"]) != limits.fast_dots


@pytest.mark.skipif(ON_GPU, reason="it launches nothing, so a run without a GPU covers it")
@pytest.mark.longest
def test_every_launch_obeys_an_npus_limits(pytestconfig):
    launches = compiled_for("ascend", pytestconfig)["launches"]
    cores = {False: SMALL_NPU.cores, True: SMALL_NPU.matrix_cores}
    assert [k for k in launches if k["programs"] > cores[k["multiplies"]]] == []
    assert [k for k in launches if k["bytes"] > 96 * 1024] == []
    # Only floats are counted, and those kernels have none.
    assert {k["name"] for k in launches if not k["bytes"]} == {
        "attention_lists_kernel",
        "experts_route_kernel",
    }
