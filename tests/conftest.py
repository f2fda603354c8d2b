import os
import sys

import torch

# Triton reads this when it is first imported.
if not torch.accelerator.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# The tensors are tiny and the workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)
# TRL would report each trainer to the Hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "0" if os.environ.get("KERNELGRAFT_TEST_DOWNLOADS") == "1" else "1")
# The unpatched models are the reference, so they must run Transformers' own code, not a peer's.
sys.modules.update(dict.fromkeys(("fla", "causal_conv1d", "mamba_ssm")))
if torch.accelerator.is_available():
    os.environ.setdefault("USE_HUB_KERNELS", "NO")

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("seeded")

if not torch.accelerator.is_available():
    from support.interpreter import speed_up

    speed_up()
else:
    from benchmarks.rehearsal import settle_cache_keys

    # So that the workers find each other's compiled kernels.
    settle_cache_keys()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def with_fast_dots(monkeypatch):
    """In the interpreter too, any padded batch is packed and attention runs on our op, as on a GPU."""
    from kernelgraft.kernels.runtime import device

    if device.INTERPRETED:
        monkeypatch.setattr(device, "lacks_fast_dots", lambda _, dtype: dtype not in device.KERNEL_DTYPES)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are slow without a GPU")
    parser.addoption("--plan", choices=["ascend", "sm_75"], help="use that hardware's launch plans here")


def pytest_configure(config):
    if config.getoption("plan"):
        from support import ASCEND_910B, T4

        from kernelgraft.kernels.runtime import device

        device.assumed = {"ascend": ASCEND_910B, "sm_75": T4}[config.getoption("plan")]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each worker is given an equal run of neighbours. It starts on its share of the longest tests."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    run = len(items) // workers + 1
    longest = [item for item in items if item.get_closest_marker("longest")]
    items[:] = [item for item in items if item not in longest]
    for worker in range(workers):
        items[worker * run : worker * run] = longest[worker::workers]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (
        torch.accelerator.is_available() or item.config.getoption("slow")
    ):
        pytest.skip("slow in the interpreter; `make test-all` runs it")
    for mark in item.iter_markers("gpu"):
        needed = mark.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip("needs a GPU" if needed == 1 else f"needs {needed} GPUs")
