"""Several processes. Imports are slow, so one launch runs every case in scripts/ranks.py."""

import contextlib
import importlib.util
import json
import warnings

import pytest
import torch
from accelerate.big_modeling import _attach_context_parallel_hooks
from support import DEVICE, ON_GPU
from support.models import DEEPSEEK_V4, LEADS, LLAMA, NEMOTRON, QWEN3_NEXT
from support.processes import accelerate_launch, run_script
from support.runs import Version, assert_same_runs, skipped_if_unpatched_fails
from support.steps import a_batch, step

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"
)
ZERO1, ZERO2, ZERO3 = (pytest.param(f"zero{stage}", marks=needs_deepspeed) for stage in (1, 2, 3))
ENGINES = ["ddp", "fsdp1", "fsdp2", ZERO1, ZERO2, ZERO3]
on_cpus = pytest.mark.skipif(
    ON_GPU, reason="two ranks over gloo run in the interpreter; hide the GPU to run them"
)

IN_BFLOAT16 = "deepseek_v4-bfloat16-checkpointing", "deepseek_v4-token_logprobs-bfloat16"
if ON_GPU:
    IN_BFLOAT16 += tuple(f"deepseek_v4-twenty-steps-{x}" for x in ("all-weights", "lora", "leaf-layers"))
# The cases that the unpatched model cannot run, in some versions of Transformers.
MAY_SKIP = {
    "ddp": ("deepseek_v4-resuming",),
    "fsdp1": (),
    "fsdp2": (),
    "zero1": IN_BFLOAT16,
    "zero2": IN_BFLOAT16,
    "zero3": IN_BFLOAT16,
    "split": ("nemotron-tensors-patched-first", "nemotron-tensors-loaded-first"),
}


def assert_cases_passed(verdicts, stack, processes, rows):
    assert {case.split("-")[0] for case in verdicts} == {row.model_type for row in rows}
    failed = []
    for case, verdict in verdicts.items():
        may_skip = case in MAY_SKIP[stack] or (processes == 1 and ("idle-rank" in case or "twenty" in case))
        if may_skip and verdict.startswith("skipped"):
            warnings.warn(f"{stack} {case} was {verdict}", stacklevel=1)
        elif verdict != "passed":
            failed.append(f"{case}: {verdict}")
    assert not failed, "\n".join(failed)


def assert_launch_passes(stack, processes, folder, rows=LEADS, cases=("",)):
    chosen = [f"{row}-{case}" for row in rows for case in cases]
    launch = run_script("ranks", stack, folder, *chosen, launcher=accelerate_launch(stack, processes))
    assert launch.returncode == 0, launch.stdout[-8000:]
    for rank in range(processes):
        assert_cases_passed(json.loads((folder / f"rank-{rank}.json").read_text()), stack, processes, rows)


def test_a_case_that_skips_unexpectedly_fails_the_launch():
    with pytest.raises(AssertionError, match="llama-resuming: skipped"):
        assert_cases_passed({"llama-tied": "passed", "llama-resuming": "skipped: no disk"}, "ddp", 2, [LLAMA])


@pytest.mark.parametrize(
    ("row", "message", "outcome"),
    [
        (NEMOTRON, "it has no plan", pytest.skip.Exception),
        (NEMOTRON, "a typo", ValueError),
        (LLAMA, "it has no plan", ValueError),
    ],
    ids=["known", "another error", "another model"],
)
def test_only_a_known_failure_of_the_unpatched_model_skips(row, message, outcome):
    with pytest.raises(BaseException, match=message) as raised, skipped_if_unpatched_fails(row, "be split"):
        raise ValueError(message)
    assert raised.type is outcome


@pytest.mark.slow
@on_cpus
@pytest.mark.parametrize("stack", [*ENGINES, "split"])
@pytest.mark.longest
def test_two_processes_over_gloo(stack, tmp_path):
    assert_launch_passes(stack, 2, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ENGINES)
@pytest.mark.parametrize("row", LEADS, ids=repr)
@pytest.mark.longest
def test_two_ranks_on_gpus(row, stack, tmp_path):
    """Over NCCL, or on a single GPU over gloo."""
    assert_launch_passes(stack, 2, tmp_path, [row], ["twenty"])


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ENGINES[1:])
@pytest.mark.longest
def test_two_ranks_offload_from_gpus(stack, tmp_path):
    assert_launch_passes(stack, 2, tmp_path, [LLAMA], ["offloaded"])


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ["ddp", "fsdp2", ZERO3])
@pytest.mark.longest
def test_two_ranks_generate_on_gpus(stack, tmp_path):
    assert_launch_passes(stack, 2, tmp_path, [LLAMA], ["generation", "grpo"])


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ["ddp", "fsdp2", ZERO3])
@pytest.mark.parametrize("rows", [(LLAMA, DEEPSEEK_V4), (NEMOTRON, QWEN3_NEXT)], ids=repr)
@pytest.mark.longest
def test_one_process_over_nccl(stack, rows, tmp_path):
    assert_launch_passes(stack, 1, tmp_path, rows)


@pytest.mark.parametrize("row", [DEEPSEEK_V4, QWEN3_NEXT], ids=repr)
def test_context_parallelism_is_still_refused_where_a_layer_needs_the_whole_sequence(row):
    version = Version(patched=True)
    with contextlib.suppress(ValueError):
        _attach_context_parallel_hooks(version.build(row))
        pytest.skip("this Accelerate does not refuse the unpatched model either")
    with pytest.raises(ValueError, match=r"(?i)context parallelism"):
        _attach_context_parallel_hooks(version.patch(version.build(row)))


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON], ids=repr)
def test_one_ranks_share_of_a_context_parallel_batch(row):
    """Ring attention itself needs several GPUs. This is all that our kernels see of it."""
    batch, positions = a_batch(), torch.tensor([0, 1, 2, 9, 10, 11], device=DEVICE)
    share = {name: values[:, positions] for name, values in batch.items()}
    share |= {"shift_labels": batch["labels"][:, positions + 1], "position_ids": positions.expand(3, -1)}

    def run(version):
        model = version.patch(version.build(row))
        _attach_context_parallel_hooks(model)
        return step(model, share | {"num_items_in_batch": 40})

    assert_same_runs(row, run)
