"""Generation, inference mode and CUDA graphs."""

import pytest
import torch
from support import launches
from support.models import DEEPSEEK_V4, LLAMA
from support.processes import CAPTURE_FAILED, run_script
from support.runs import (
    LOSS_KERNELS,
    Version,
    assert_same_runs,
    llama_first,
    skipped_if_unpatched_fails,
    slow_leads,
)
from support.steps import a_batch


def generated(model, **options):
    prompt = a_batch()["input_ids"][:2, :9]
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    output = model.eval().generate(
        prompt, attention_mask=mask, max_new_tokens=4, min_new_tokens=4, do_sample=False,
        return_dict_in_generate=True, output_logits=True, **options,
    )  # fmt: skip
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


@llama_first
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(row, cache):
    options = {"cache_implementation": cache, "disable_compile": True}
    if cache == "static" and row is not LLAMA:
        with skipped_if_unpatched_fails(row, "use a static cache"):
            generated(Version().build(row, shallow=False), **options)

    def run(version):
        return generated(version.patch(version.build(row, shallow=False)), **options)

    assert_same_runs(row, run, without=LOSS_KERNELS, backward=False)


@pytest.mark.gpu
def test_generate_compiles_the_steps_of_a_static_cache():
    def run(version):
        torch.compiler.reset()
        model = version.patch(version.build(LLAMA))
        results = generated(model, cache_implementation="static", disable_compile=not version.patched)
        assert hasattr(model, "_compiled_call") == version.patched
        return results

    assert_same_runs(LLAMA, run, without=LOSS_KERNELS, backward=False)


@llama_first
def test_inference_mode(row):
    def run(version):
        with torch.inference_mode():
            output = version.patch(version.build(row)).eval()(**a_batch())
        return {"loss": output.loss, "logits": output.logits}

    assert_same_runs(row, run, without=LOSS_KERNELS, backward=False)


@llama_first
def test_training_after_inference_mode(row):
    """Whatever the first call caches must not be an inference tensor."""
    version = Version(patched=True)
    model = version.patch(version.build(row))
    with torch.inference_mode():
        model(**a_batch())
    with launches() as launched:
        model(**a_batch()).loss.backward()
    row.assert_kernels_ran(launched)


@pytest.mark.gpu
@slow_leads
@pytest.mark.longest
def test_a_cuda_graph_of_a_forward_pass_and_of_a_training_step(row):
    """In processes of their own, since a capture that fails can leave CUDA unusable."""
    ours = run_script("cuda_graphs", row.model_type, "patched")
    if ours.returncode and row is DEEPSEEK_V4:
        plain = run_script("cuda_graphs", row.model_type, "unpatched")
        as_far = ours.stdout.count("was captured") >= plain.stdout.count("was captured")
        if ours.returncode == plain.returncode == CAPTURE_FAILED and as_far:
            pytest.skip(f"the unpatched model cannot be captured: {plain.stdout[-600:]}")
    assert ours.returncode == 0, ours.stdout[-6000:]
