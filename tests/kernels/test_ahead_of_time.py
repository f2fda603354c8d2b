"""Without a GPU, the kernels are still compiled for one and checked against its limits."""

import json
import os
import subprocess
import sys

import pytest
from support import ON_GPU
from support.ahead_of_time import TARGETS
from support.models import slow_unless
from support.ops import MAIN_OPS

# Hopper, and the two targets with the least shared memory.
QUICK = ("sm_90", "sm_89", "gfx942")


@pytest.mark.skipif(ON_GPU, reason="the other tests compile for the GPU that is here")
@pytest.mark.parametrize("target", [slow_unless(name in QUICK, name) for name in TARGETS])
def test_every_kernel_compiles_once_and_fits(target, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        "-m",
        "support.ahead_of_time",
        target,
        *["--slow"] * pytestconfig.getoption("slow"),
    ]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout.splitlines()[-1])

    names = {kernel["name"].removesuffix("_kernel") for kernel in found["kernels"]}
    assert names >= {name for op in MAIN_OPS for name in op.kernels}
    assert [k for k in found["kernels"] if k["shared"] > found["limit"] or k["threads"] > 1024] == []
    assert found["recompiled"] == []
