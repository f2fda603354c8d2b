"""The benchmark's own logic. Nothing here is timed."""

import pytest

from benchmarks import tune
from benchmarks.cases import matching
from benchmarks.present import plots, tables
from kernelgraft.kernels.ops.norm import kernels as norm_kernels


def cell(ms):
    return {"ms": ms, "peak_mib": 2048, "extra_mib": 64}


RESULTS = {
    "gpu": "A card",
    "copy_rate": 3e12,
    "matmul_rate": 7e14,
    "versions": {"torch": "2"},
    "cases": {
        "an op": {
            "floor_ms": 0.4,
            "contenders": {
                "kernelgraft": cell(0.5),
                "eager": cell(2.0),
                "Liger": {"error": "ImportError"},
                "FLA": cell(0.75),
                "bare matmuls": cell(0.1),
            },
        },
        "a model": {"floor_ms": None, "contenders": {"kernelgraft": cell(100), "compile": cell(90)}},
    },
}


def test_the_table_compares_with_the_best_peer_and_shows_failures():
    rows = tables(RESULTS).splitlines()
    others = "FLA 0.750 / 64; bare matmuls 0.100 / 64"
    assert f"| an op | 0.500 / 64 | 2.00 / 64 |  | failed | {others} | 1.50 | 1.25 |" in rows
    assert "| a model | 100.0 / 2.0 |  | 90.0 / 2.0 |  |  | 0.90 |" in rows


def test_plots(tmp_path):
    plots(RESULTS, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models.png", "ops.png"]


def test_a_pattern_that_matches_nothing_lists_the_cases():
    with pytest.raises(SystemExit, match="model llama-1b"):
        matching("no such case")


def test_a_sweep_tries_every_combination_and_restores_the_constant():
    constant, kernels, candidates = tune.parse("ops.norm.kernels.BACKWARD@sum:stages=1,2:max_block=None")
    assert kernels == "sum"
    assert candidates == [{}, {"stages": 1, "max_block": None}, {"stages": 2, "max_block": None}]
    before = norm_kernels.BACKWARD
    with tune.changed(constant, {"stages": 9}):
        assert norm_kernels.BACKWARD.stages == 9
    assert norm_kernels.BACKWARD is before
