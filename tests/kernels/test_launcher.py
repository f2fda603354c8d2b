"""A remembered binary must not be started on arguments for which Triton would have compiled another."""

import os
import runpy
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from support import ON_GPU, launches
from support.ops import MAIN_OPS, Draw

from kernelgraft.kernels.runtime import device, triton_private
from kernelgraft.kernels.runtime.launch import launch
from kernelgraft.kernels.runtime.triton_private import describe_arguments


def test_whatever_triton_specialises_on_changes_the_key():
    aligned = torch.zeros(8)
    different = [aligned, aligned[1:], aligned.half(), None, 1, 2, 16, 2**31, 2**31 + 1, 1.0, True]
    different += [(1.0,), (1.0, 1.0), (aligned,), (aligned, aligned), (aligned, aligned[1:])]
    assert len({tuple(describe_arguments((value,))[0]) for value in different}) == len(different)
    address = aligned.data_ptr()
    assert describe_arguments((aligned[1:], (aligned, aligned[1:])))[1] == [
        address + 4,
        (address, address + 4),
    ]
    assert describe_arguments((3, 32, 0.5))[0] == describe_arguments((5, 4096, 2.0))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_a_misaligned_input_between_aligned_ones(op):
    for shift in (0, 0, 1, 1, 0):
        inputs = op.inputs(Draw())
        name, x = next(iter(inputs.items()))
        moved = x.new_empty(x.numel() + 1)[shift:].as_strided(x.shape, x.stride())
        inputs[name] = moved.copy_(x.detach()).requires_grad_()
        op.assert_accurate(inputs)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests launch on the real driver")
def test_the_driver_gets_the_same_bytes_as_from_tritons_public_launcher(tmp_path):
    """A Triton release joins `TESTED_RELEASES` once this passes under it."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.launchers", tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) > 50


@pytest.mark.parametrize(
    ("version", "is_direct"),
    [("3.6.0+git9844da95", True), ("3.9.1", True), ("3.10.0", False), ("4.0.0", False)],
)
def test_only_a_tested_triton_is_started_directly(version, is_direct, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(triton, "knobs", SimpleNamespace(runtime=SimpleNamespace(interpret=False)))
    monkeypatch.setattr(torch.version, "hip", None)
    again = runpy.run_path(triton_private.__file__, run_name=f"{triton_private.__package__}.again")
    assert again["STARTS_DIRECTLY"] == is_direct


@pytest.mark.parametrize("known", [{"enable_fp_fusion": True}, {}], ids=["known", "unknown"])
def test_the_public_launcher_asks_for_fusion_where_the_back_end_knows_it(known, monkeypatch):
    backend = SimpleNamespace(parse_options=lambda _: SimpleNamespace(num_warps=4, **known))
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    monkeypatch.setattr(triton_private, "make_backend", lambda _: backend)
    monkeypatch.setattr(triton_private, "compiler_options", triton_private.compiler_options.__wrapped__)
    monkeypatch.setattr(triton_private, "STARTS_DIRECTLY", False)
    monkeypatch.setattr(device, "INTERPRETED", False)
    kernel, x = mock.MagicMock(__name__="any_kernel"), torch.zeros(1)
    for _ in range(2):
        launch(kernel, 3, 8, x, WIDTH=5)
    assert kernel[3,].call_args_list == [mock.call(x, num_warps=8, WIDTH=5, **known)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_every_op_through_the_public_launcher(op, monkeypatch):
    monkeypatch.setattr(triton_private, "STARTS_DIRECTLY", False)
    with launches() as launched:
        op.assert_accurate(op.inputs(Draw()))
    assert set(op.kernels) <= set(launched)


@triton.jit
def fill_kernel(x_ptr):
    tl.store(x_ptr, 7.0)


@pytest.mark.gpu
@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="later releases build no launchers")
def test_a_launcher_is_built_beside_its_kernel(tmp_path, monkeypatch):
    x, threads, build = torch.zeros(1, device="cuda"), [], triton.runtime.build._build
    triton_private.compiler_options()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        triton.runtime.build, "_build", lambda *args: threads.append(threading.get_ident()) or build(*args)
    )
    launch(fill_kernel, 1, 1, x)
    assert x.item() == 7
    assert len(threads) == 1 and threads != [threading.get_ident()]
