"""A user's program, written against version 0.1.0. If it needs a change to run, so do theirs.

It uses only the public surface, and writes to the current folder.
"""

import json
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from transformers.models.olmo2 import modeling_olmo2 as olmo2

import kernelgraft
from kernelgraft import kernels
from kernelgraft.extend import add_architecture

SWITCHES = (
    "norm", "activation", "rope", "fused_loss", "mhc", "linear_attention", "experts", "attention", "lora",
)  # fmt: skip
IN_A_LLAMA = {"norm", "activation", "rope", "fused_loss", "attention"}
SIZES = {
    "vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 2,
}  # fmt: skip
TOKENS = torch.arange(3, 15).view(2, 6)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


def build(model_type="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config)


def switches_on(model):
    return {entry.switch for entry in kernelgraft.report(model).swapped}


def raises(kind, function, *arguments, **named):
    try:
        function(*arguments, **named)
    except kind:
        return True
    return False


def patch_and_undo():
    model = build()
    expected = model(**BATCH)
    patch = kernelgraft.apply_kernels(model, strict=True, **dict.fromkeys(SWITCHES, True))
    assert isinstance(patch, kernelgraft.Patch) and "LlamaRMSNorm" in str(patch)
    assert switches_on(model) >= IN_A_LLAMA
    output = model(**BATCH)
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
    logprobs = kernelgraft.token_logprobs(model=model, batch=BATCH)
    torch.testing.assert_close(-logprobs[:, 1:].mean(), expected.loss)
    for switch in SWITCHES:
        with kernelgraft.apply_kernels(model, **{switch: False}):
            assert switch not in switches_on(model)
    assert switches_on(model) >= IN_A_LLAMA
    patch.undo()
    assert type(model) is transformers.LlamaForCausalLM and not switches_on(model)


def patch_a_family():
    assert raises(ValueError, kernelgraft.apply_kernels_to_nemotron, build())
    model = build()
    kernelgraft.apply_kernels_to_llama(model, strict=True, rope=False)
    assert switches_on(model) >= IN_A_LLAMA - {"rope"}
    with kernelgraft.apply_kernels_to_nemotron(strict=True):
        assert "norm" in switches_on(build("nemotron"))
    assert not switches_on(build("nemotron"))
    for call in (kernelgraft.apply_kernels_to_mhc, kernelgraft.apply_kernels_to_qwen3_next):
        call(fused_loss=False).undo()


def read_the_report_and_the_verdict():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build(), config)
    kernelgraft.apply_kernels(model, strict=True, rope=False)
    report = kernelgraft.report(model)
    assert "lora" in switches_on(model)
    assert report.model_class == "PeftModel" and report.backend in str(report) and not report.notes
    for entry in report.swapped:
        assert entry.reason is None and entry.kernel and entry.module_class in str(entry)
        assert all(model.get_submodule(path) for path in entry.modules) and not dict(entry.fallbacks)
    assert [entry.switch for entry in report.left if isinstance(entry.reason, str)] == ["rope"]

    verdict = kernelgraft.verify(model=model, batch=BATCH)
    assert verdict and verdict.ok and verdict.backend in str(verdict), verdict
    assert verdict.module is None and verdict.switch is None
    assert "loss" in [difference.name for difference in verdict.differences]
    assert all(each.ok and each.error <= each.tolerance for each in verdict.differences)


@dataclass
class OwnArguments(kernelgraft.KernelgraftArguments, transformers.Seq2SeqTrainingArguments):
    pass


def train_with_the_flag():
    parsed = transformers.HfArgumentParser(kernelgraft.TrainingArguments).parse_args_into_dataclasses([
        "--output_dir", "out", "--max_steps", "1", "--use_cpu", "--report_to", "none",
        "--use_kernelgraft", "--kernelgraft_config", json.dumps({"rope": False}),
    ])[0]  # fmt: skip
    own = OwnArguments(
        "out", max_steps=1, use_cpu=True, use_kernelgraft=True, kernelgraft_config={"rope": False}
    )
    saved = torch.load(Path(__file__).with_name("training_args.bin"), weights_only=False)
    for arguments in (parsed, own, saved):
        model, rows = build(), [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        assert switches_on(model) & IN_A_LLAMA == IN_A_LLAMA - {"rope"}
        assert not torch.equal(model.lm_head.weight, build().lm_head.weight)


def add_an_architecture():
    add_architecture(
        "olmo2", rms_norm=olmo2.Olmo2RMSNorm, swiglu_mlp="Olmo2MLP", attention=[olmo2.Olmo2Attention],
        causal_lm=olmo2.Olmo2ForCausalLM,
    )  # fmt: skip
    add_architecture("a_model_of_our_own", relu_squared="OwnActivation", experts="OwnExperts")
    model = build("olmo2")
    kernelgraft.apply_kernels(model, strict=True)
    assert switches_on(model) >= IN_A_LLAMA


def build_a_model_from_the_ops():
    leaves = []

    def leaf(*shape):
        leaves.append(torch.randn(shape, requires_grad=True))
        return leaves[-1]

    x = kernels.rms_norm(leaf(2, 6, 8), leaf(8), 1e-6, zero_centered=True)
    x, residual = kernels.add_rms_norm(kernels.causal_conv1d(x, leaf(8, 4), leaf(8)), x, leaf(8))
    q, k = kernels.rope(x[:, :, None], x[:, :, None], *torch.rand(2, 2, 6, 8), heads_dim=2)
    gates = leaf(2, 6, 1).sigmoid()
    mixed, state = kernels.gated_delta_rule(q, kernels.l2_norm(k), leaf(2, 6, 1, 8), -gates, gates)
    assert state.shape == (2, 1, 8, 8)
    x = kernels.sigmoid_gate(kernels.gated_rms_norm(mixed[:, :, 0], residual, leaf(8)), residual)

    streams, site = kernels.expand_streams(x, 2), (leaf(8, 16), leaf(8), leaf(3))
    streams = kernels.mhc_site(streams, kernels.relu_squared, *site, iterations=2)
    pre, post, res = kernels.mhc_coefficients(streams, *site, iterations=2)
    streams = kernels.mhc_post_residual(streams, kernels.mhc_pre_aggregate(streams, pre), post, res)
    x = kernels.layer_norm(kernels.collapse_streams(streams), leaf(8), leaf(8)).flatten(0, 1)

    slots, ends = kernels.sort_by_expert(torch.arange(24).view(12, 2) % 3, 3)
    assert ends.tolist() == [8, 16, 24]
    rows = kernels.swiglu(kernels.gather_by_expert(x, slots), limit=5.0)
    x = kernels.sum_from_experts(rows, slots, leaf(12, 2))
    kernels.linear_cross_entropy(x, leaf(40, 4), TOKENS.flatten(), leaf(40), divisor=24).backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in leaves)


def check_from_the_command_line():
    build().config.save_pretrained("llama")
    Path("config.json").write_text("{")
    for path, status in (("llama", 0), ("config.json", 2)):
        sys.argv = ["kernelgraft", "check", path]
        try:
            runpy.run_module("kernelgraft", run_name="__main__")
        except SystemExit as stop:
            assert stop.code == status, path
        else:
            raise AssertionError("the command gave no exit status")


if __name__ == "__main__":
    patch_and_undo()
    patch_a_family()
    read_the_report_and_the_verdict()
    train_with_the_flag()
    add_an_architecture()
    build_a_model_from_the_ops()
    check_from_the_command_line()
    print("the program ran to its end")
