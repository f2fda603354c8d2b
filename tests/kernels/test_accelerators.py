"""The device layer, and an Ascend NPU's launch plans. `--plan ascend` runs every other test under them."""

import ast
import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from support import SMALL_NPU, launches
from support.models import slow_unless
from support.ops import MAIN_OPS, Draw

import kernelgraft
from kernelgraft.kernels.runtime import device

PACKAGE = Path(kernelgraft.__file__).parent
# cuda_graphs is a switch of ours.
VENDOR = re.compile(r"(^|_)(cuda(?!_graphs$)|cudnn|hip|npu|nvtx)(_|$)")


def vendor_names(source):
    """The attributes, imports and device names that belong to one maker's hardware."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield from filter(VENDOR.search, [node.attr])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from filter(VENDOR.search, re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"(cuda|npu)(:\d+)?", str(node.value)):
            yield repr(node.value)


def test_only_the_device_layer_names_a_makers_hardware():
    planted = "from torch.cuda import amp; x.is_cuda; torch._C._cuda_init(); x.to('cuda:0')"
    assert len(list(vendor_names(planted))) == 4
    found = {(path.name, name) for path in PACKAGE.rglob("*.py") for name in vendor_names(path.read_text())}
    # Beside the runtime's, these two hold all that needs CUDA's graphs and its streams.
    allowed = {"device.py", "torch_private.py", "triton_private.py", "capture.py", "streams.py"}
    assert {file for file, _ in found} == allowed


@pytest.mark.parametrize(
    "op",
    [slow_unless(op.name in ("l2_norm", "mhc_site", "gated_delta_rule"), op) for op in MAIN_OPS],
    ids=repr,
)
def test_values_and_gradients_under_an_npus_plan(op, monkeypatch):
    monkeypatch.setattr(device, "assumed", SMALL_NPU)
    # Wider than a block, with more tiles than programs.
    shape = {"tokens": 20, "width": 70} if op.name.startswith(("mhc", "gated_delta")) else {"width": 2100}
    with launches() as launched:
        op.assert_accurate(op.inputs(Draw(**shape)))
    assert set(op.kernels) <= set(launched)


def test_an_npu_is_asked_through_its_own_interfaces(monkeypatch):
    """The stand-ins have the names that torch_npu and triton-ascend document."""
    npu = SimpleNamespace(
        current_device=lambda: 0, device=contextlib.nullcontext, is_current_stream_capturing=lambda: True
    )
    counts = {1: {"num_vectorcore": 40, "num_aicore": 20}}
    driver = SimpleNamespace(active=SimpleNamespace(utils=SimpleNamespace(get_device_properties=counts.get)))
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(triton.runtime, "driver", driver)
    second = SimpleNamespace(type="npu", index=1)

    monkeypatch.setattr(device, "KERNEL_DEVICES", ("cuda",))
    assert not device.has_kernels(second)
    monkeypatch.setattr(device, "KERNEL_DEVICES", ("cuda", "npu"))
    assert device.has_kernels(second)
    limits = device._measured.__wrapped__(second)
    assert (limits.max_programs, limits.max_dot_programs, limits.buffer_bytes) == (40, 20, 96 * 1024)
    assert not device.is_current(second) and device.is_current(SimpleNamespace(type="npu", index=0))
    with device.made_current(second) as entered:
        assert entered is second
    assert not device.may_synchronize(SimpleNamespace(device=second))
