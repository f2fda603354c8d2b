"""The benchmark's own logic. Nothing here is timed."""

from collections import Counter

import pytest
from support import launches

from benchmarks import tune
from benchmarks.cases import matching
from benchmarks.measure import parts_of
from benchmarks.present.entries import entries_of, tables
from benchmarks.present.plots import draw_ops, draw_studies
from benchmarks.studies import CURVES, FIRST_STEP, GROWTH, LONGEST, VERIFY, one_pass
from kernelgraft.kernels.ops.norm import kernels as norm_kernels
from kernelgraft.kernels.runtime.launch import launch_counts

PARTS = {"matmul": 60, "attention": 20, "our kernels": 10, "other kernels": 5}


def op(ms):
    return {"ms": ms, "forward_ms": ms / 2, "backward_ms": ms / 2, "forward_mib": 8, "extra_mib": 64}


def clocked(ms, peak=2048):
    return {"ms": ms, "peak_mib": peak, "extra_mib": 1, "gpu_ms": 95, "parts_ms": PARTS}


def case(contenders, floor=None, point=None):
    return {"by_wall_time": point is None, "floor_ms": floor, "point": point, "contenders": contenders}


def curves(ours, nudged):
    return {"unpatched": [3.0, 1.0], "kernelgraft": [3.0, ours], "nudged": [3.0, nudged]}


VERIFIED = {"ok": True, "usual": 0.0039, "worst": 0.02, "whole": 1.5, "planted": 9, "missed": ["one"]}
OP = {"kernelgraft": op(0.5), "eager": op(2.0), "Liger": {"error": "ImportError"}, "FLA": op(0.75)}
OTHERS = "FLA 0.750 / 64; bare matmuls 0.100 / 64"
RESULTS = {
    "commit": "abc1234",
    "gpu": "A card",
    "copy_rate": 3e12,
    "matmul_rate": 7e14,
    "versions": {"torch": "2"},
    "jobs": {},
    "cases": {
        "an op": case(OP | {"bare matmuls": op(0.1)}, 0.4, ("op", 512)),
        "host time, an op": case({"kernelgraft": clocked(0.2), "Liger": clocked(0.4)}, 1e-3),
        "own": case({"kernelgraft": clocked(11), "eager": clocked(30), "plain residuals": clocked(10)}),
    },
    "studies": {
        FIRST_STEP: {"one": {"kernelgraft": 5.0}},
        CURVES: {"one": [curves(1.2, 0.8), curves(1.6, 1.2)]},
        VERIFY: {"one": VERIFIED | {"seconds": 7.2, "reserved_mib": 3072, "training_mib": 2048}},
        GROWTH: {"one": [{"batch": [2, 1000], **clocked(1)}, {"batch": [2, 9000], "error": "too large"}]},
        LONGEST: {"eager": 8192},
    },
}


@pytest.mark.parametrize(
    ("block", "row"),
    [
        ("ops", f"an op | 0.500 / 64 | 2.00 / 64 |  | failed | {OTHERS} | 1.50 | 1.25"),
        ("host", "host time, an op | 0.200 / 1 |  |  | 0.400 / 1 |  | 2.00"),
        (FIRST_STEP, "one | 5.0 | "),
        (LONGEST, "eager | 8,192"),
        ("mhc cost", "own | 10.0 | 11.0 | 30.0 | 10.0%"),
        (GROWTH, "one | 2 x 1000 | 20.0 | 75.0 | 37.5 | 2.0"),
        (CURVES, "one | 2.000 | +0.2000 ± 0.1000 | +0.0000 ± 0.1000"),
        (VERIFY, "one | match | 0.39% | 2% | 150% | 8 of 9 | 7 | 3.0 / 2.0"),
    ],
    ids=lambda value: value[:8],
)  # fmt: skip
def test_tables(block, row):
    assert tables(entries_of(RESULTS))[block].splitlines()[2] == f"| {row} |"


def test_plots(tmp_path):
    draw_ops(RESULTS["cases"], tmp_path)
    draw_studies(RESULTS["studies"], tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["curves", "growth", "ops"]


def test_a_profile_is_split_by_the_kernels_names(monkeypatch):
    monkeypatch.setitem(launch_counts, "rope_kernel", 1)
    kernels = {"nvjet_sm90": 1, "cutlass_fmha": 2, "attention_scores_kernel": 4, "rope_kernel": 8, "add": 16}
    assert parts_of(Counter(kernels)) == {"matmul": 1, "attention": 6, "our kernels": 8, "other kernels": 16}


def test_a_studys_pass_trains_a_jobs_model_at_another_shape(monkeypatch):
    monkeypatch.setitem(one_pass.BY_MODEL, "llama-1b", one_pass.BY_MODEL["llama-1b"].tiny())
    with one_pass.one_pass("llama-1b", "kernelgraft", (1, 8)) as step, launches() as counted:
        step()
    assert any("backward" in name for name in counted)


def test_a_pattern_that_matches_nothing_lists_the_cases():
    with pytest.raises(SystemExit, match="rms_norm"):
        matching("no such case")


def test_a_sweep_tries_every_combination_and_restores_the_constant():
    constant, kernels, candidates = tune.parse("ops.norm.kernels.BACKWARD@sum:stages=1,2:max_block=None")
    assert kernels == "sum"
    assert candidates == [{}, {"stages": 1, "max_block": None}, {"stages": 2, "max_block": None}]
    before = norm_kernels.BACKWARD
    with tune.changed(constant, {"stages": 9}):
        assert norm_kernels.BACKWARD.stages == 9
    assert norm_kernels.BACKWARD is before
