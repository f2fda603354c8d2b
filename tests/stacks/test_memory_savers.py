"""Gradient checkpointing, and layers that `device_map` offloads."""

import gc

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, attach_align_device_hook_on_blocks
from support import DEVICE, ON_GPU, launches
from support.graphs import codes_of, with_graphs  # noqa: F401
from support.guards import codes_left, codes_of_calls, layer_of, left_besides_linear_layers
from support.models import LLAMA, with_lora
from support.runs import (
    LOSS_KERNELS,
    Version,
    assert_same_runs,
    gradients_of,
    llama_first,
    logprobs_from_logits,
    slow_leads,
    weighted_sum,
)
from support.steps import a_batch, step

import kernelgraft
from kernelgraft.graft.fallbacks import Code
from kernelgraft.kernels.runtime import device
from kernelgraft.step.memory.footprint import Allocations
from kernelgraft.swaps.loss.lazy_logits import view_of

both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


@llama_first
@both_kinds
def test_two_forwards_before_one_backward(row, reentrant):
    def run(version):
        model = version.patch(version.build(row, shallow=False))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        first, second = model(**a_batch(1)).loss, model(**a_batch(2)).loss
        (first + 2 * second).backward()
        return {"losses": torch.stack((first, second)).detach(), **gradients_of(model)}

    assert_same_runs(row, run)


def held_by_count(model):
    with Allocations() as made:
        loss = model(**a_batch(4), use_cache=False).loss
    gc.collect()
    assert loss.requires_grad
    return made.still_held()


def held_on_the_gpu(model):
    batch = a_batch(64)
    # The first step allocates workspaces that stay.
    step(model, batch)
    gc.collect()
    before = torch.cuda.memory_allocated()
    loss = model(**batch, use_cache=False).loss
    gc.collect()
    assert loss.requires_grad
    return torch.cuda.memory_allocated() - before


@slow_leads
@both_kinds
@pytest.mark.parametrize("held", [held_by_count, pytest.param(held_on_the_gpu, marks=pytest.mark.gpu)])
def test_checkpointing_frees_as_much_as_it_does_unpatched(row, reentrant, held):
    def measured(patched, checkpointing):
        version = Version(patched)
        # A replay's activations lie in the graphs' pool, which is held between steps too.
        model = version.patch(version.build(row, shallow=False), cuda_graphs=False)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return held(model)

    ours = measured(patched=True, checkpointing=True)
    assert 2 * ours < measured(patched=True, checkpointing=False)
    assert ours <= measured(patched=False, checkpointing=True)


def offloaded(version, row, folder, patched_first=False):
    """The first layer and the head are on the CPU beside a GPU, and on the disk beside a CPU."""
    model = version.build(row, shallow=False)
    folder /= str(version)
    model.save_pretrained(folder)
    near, far = (0, "cpu") if ON_GPU else ("cpu", "disk")
    places = {f"model.{name}": near for name, _ in model.model.named_children() if name != "layers"}
    places |= {"model.layers.0": far, "model.layers.1": near, "lm_head": far}
    with getattr(kernelgraft, f"apply_kernels_to_{row.family}")() as future:
        if not (version.patched and patched_first):
            future.undo()
        model = row.auto.from_pretrained(folder, device_map=places, offload_folder=folder / "offloaded")
    assert model.lm_head.weight.is_meta
    return model if patched_first else version.patch(model)


@llama_first
@pytest.mark.parametrize("patched_first", [True, False], ids=["patched-first", "loaded-first"])
def test_training_the_layers_that_are_not_offloaded(row, patched_first, tmp_path):
    def run(version):
        model = offloaded(version, row, tmp_path, patched_first).train()
        results = step(model)
        assert "model.embed_tokens.weight" in results
        assert not (version.patched and left_besides_linear_layers(model))
        return results

    assert_same_runs(row, run)


def test_the_report_says_that_offloaded_weights_are_not_replayed(with_graphs, monkeypatch):  # noqa: F811
    monkeypatch.setattr(device, "has_graphs", lambda where: where.type == DEVICE)
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    cpu_offload(model, torch.device(DEVICE))
    model(**a_batch())
    assert Code.OFFLOADED in codes_of(model, "cuda_graphs")
    assert "offload no weights" in kernelgraft.report(model).summary


def with_device_hooks(model):
    """As under a `device_map` over several GPUs, which hooks every module that has weights."""
    names = [
        "",
        "lm_head",
        *(f"model.{name}" for name, _ in model.model.named_children() if name != "layers"),
    ]
    names += [f"model.layers.{index}" for index in range(len(model.model.layers))]
    attach_align_device_hook_on_blocks(model, dict.fromkeys(names, DEVICE), dict.fromkeys(names, False))
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_linear_layers_stay_fused_under_a_device_map(lora):
    def run(version):
        model = with_device_hooks(version.build(LLAMA))
        model = version.patch(with_lora(model) if lora else model)
        with launches() as launched:
            results = step(model, autocast=torch.bfloat16)
        if version.patched:
            assert launched["lora_down_gradient"] == 4 * lora and not codes_left(model)
            assert not codes_of_calls(model, "attention")
        return results

    assert_same_runs(LLAMA, run, torch.bfloat16)


@pytest.mark.parametrize(("name", "value"), [("offload", True), ("execution_device", "meta")])
def test_a_device_hook_that_does_more_ends_the_fusion(name, value):
    model = with_device_hooks(LLAMA.build(**LLAMA.shallow))
    kernelgraft.apply_kernels(model)
    model(**a_batch(1))
    setattr(layer_of(model).self_attn.k_proj._hf_hook, name, value)
    assert codes_left(model) == [("attention", Code.OFFLOADED)]


def test_a_forward_that_wraps_a_device_hook_still_runs():
    def run(version):
        model = version.patch(with_device_hooks(version.build(LLAMA)))
        layer = layer_of(model).self_attn.v_proj
        layer.forward = lambda x, hooked=layer.forward: 2 * hooked(x)
        return step(model)

    assert_same_runs(LLAMA, run)


def test_logits_stay_lazy_when_a_device_map_moves_them():
    """The model's hook sends its outputs to the device of its inputs, for which `meta` stands here."""
    model, hook = LLAMA.build(**LLAMA.shallow), AlignDevicesHook(io_same_device=True)
    kernelgraft.apply_kernels(model)
    hook.input_device = torch.device("meta")
    logits = hook.post_forward(model, model(**a_batch(), use_cache=False)).logits
    assert logits.is_meta and view_of(logits) is not None and not codes_of_calls(model, "fused_loss")


@slow_leads
def test_generation_with_offloaded_layers(row, tmp_path):
    def run(version):
        prompt = a_batch()["input_ids"][:2, :9]
        output = offloaded(version, row, tmp_path).generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False,
            return_dict_in_generate=True, output_logits=True,
        )  # fmt: skip
        return {"logits": torch.stack(output.logits)}

    assert_same_runs(row, run, without=LOSS_KERNELS, backward=False)


def test_token_logprobs_with_an_offloaded_head(tmp_path):
    def run(version):
        model = offloaded(version, LLAMA, tmp_path)
        logprobs = (kernelgraft.token_logprobs if version.patched else logprobs_from_logits)(model, a_batch())
        weighted_sum(logprobs).backward()
        return {"logprobs": logprobs.detach(), **gradients_of(model)}

    assert_same_runs(LLAMA, run)
