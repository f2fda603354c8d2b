"""Models whose experts are in 4 bits: by `quantize_experts`, or by bitsandbytes' `replace_parameter_4bit`."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import DEVICE, launches
from support.generation import forced
from support.graphs import codes_of, decoded, dropped, replayed, report_on, with_graphs  # noqa: F401
from support.models import (
    GPT_OSS,
    LLAMA4,
    NEMOTRON_H,
    QWEN3_MOE,
    QWEN3_NEXT,
    slow_unless,
    with_lora,
)
from support.older import skip_if_it_keeps_its_padding
from support.processes import ROOT, free_port
from support.quantised import in_4_bits
from support.runs import Version, assert_same_runs, outcome_of
from support.steps import a_batch, assert_bit_identical, right_padded, step
from support.training import make_trainer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from kernelgraft import apply_kernels, apply_kernels_to_llama, report, verify
from kernelgraft.graft.libraries import bitsandbytes as library
from kernelgraft.kernels.ops.linear.four_bit import FourBit
from kernelgraft.patching.apply import unpatch
from kernelgraft.swaps.experts import stacks_of
from kernelgraft.swaps.quantised_stack import QuantisedStack

peft, bitsandbytes = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Could not find a config file")
SCRIPT = Path(__file__).parent / "scripts" / "qlora_under_ddp.py"
ROWS = [QWEN3_MOE, *(slow_unless(False, row) for row in (GPT_OSS, NEMOTRON_H, QWEN3_NEXT))]
WIDTHS = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 128}
# So that the other layers' rows are whole blocks too.
OTHER_WIDTHS = {
    "nemotron_h": {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 64},
    "qwen3_next": {"linear_value_head_dim": 64, "shared_expert_intermediate_size": 64},
}


def built(row, precision=torch.float32, **changes):
    model = Version(precision=precision).build(row, **WIDTHS | OTHER_WIDTHS.get(row.model_type, {}) | changes)
    return model.to(precision)


def stacks_in(model):
    return [(module, name) for module in model.modules() for name in stacks_of(module)]


def loaded(row=QWEN3_MOE, precision=torch.float32, **options):
    model = built(row, precision)
    with apply_kernels(quantize_experts=True):
        return in_4_bits(row, model, precision, **options)


def rounded(row=QWEN3_MOE, precision=torch.float32, kind="nf4", coded_scales=True):
    """The same model without us: its experts are plain tensors of the values that bitsandbytes keeps."""
    model, functions = (
        in_4_bits(row, built(row, precision), precision, kind, coded_scales),
        bitsandbytes.functional,
    )
    for module, name in stacks_in(model):
        weight = getattr(module, name)
        packed = functions.quantize_4bit(weight.data, None, None, 64, coded_scales, kind)
        weight.data = functions.dequantize_4bit(*packed)
    return model


def parametrized(row=QWEN3_MOE):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    model = in_4_bits(row, built(row))
    for module, name in stacks_in(model):
        replace_parameter_4bit(module, name, compress_statistics=True, quant_type="nf4")
    return model


def adapted(model, on_experts=True, **options):
    names = sorted({f"experts.{name}" for _, name in stacks_in(model)}) if on_experts else None
    return with_lora(model, target_modules=["q_proj"], target_parameters=names, **options).train()


def logits_of(model):
    # With gradients, since bitsandbytes may otherwise repack its layers for a CPU.
    return model.train()(a_batch()["input_ids"], use_cache=False).logits.detach()


def assert_same_logits(first, second):
    torch.testing.assert_close(logits_of(first), logits_of(second), rtol=1e-4, atol=1e-4)


def assert_same_experts(model, expected):
    pairs = list(zip(stacks_in(model), stacks_in(expected), strict=True))
    assert pairs and all(torch.equal(getattr(*ours), getattr(*theirs)) for ours, theirs in pairs)


def assert_in_4_bits(model):
    assert {type(getattr(*place)) for place in stacks_in(model)} == {QuantisedStack}


def assert_experts_kept_their_kernels(model):
    found = report(model)
    assert [(e.detail, e.fallbacks) for e in found.swapped if e.switch == "experts"][-1] == ("in 4 bits", {})
    assert not [e for e in found.left if e.switch == "experts" or e.kernel == "grouped LoRA"]


@pytest.mark.parametrize("row", [*ROWS, slow_unless(False, LLAMA4)], ids=repr)
@pytest.mark.parametrize("precision", [torch.float32, slow_unless(False, torch.bfloat16)], ids=str)
def test_a_step_with_lora_on_the_experts(row, precision):
    def run(version):
        model = loaded(row, precision) if version.patched else version.nudged(rounded(row, precision))
        checkpointing = model.supports_gradient_checkpointing
        model = adapted(peft.prepare_model_for_kbit_training(model, checkpointing, {"use_reentrant": False}))
        if not version.patched and precision != torch.float32:
            # Of Transformers' implementations only this one follows autocast, as ours does.
            model.set_experts_implementation("eager")
        with launches() as launched:
            results = step(version.patch(model), autocast=None if precision == torch.float32 else precision)
        if version.patched:
            assert_in_4_bits(model)
            assert_experts_kept_their_kernels(model)
            assert launched["dequantise"] and launched["experts_gradient"] == 2 * len(stacks_in(model))
        return results

    assert_same_runs(row, run, precision)


@pytest.mark.slow
def test_through_trainer_and_the_adapters_load_on_the_plain_model(tmp_path):
    def run(version):
        model = adapted(loaded() if version.patched else version.nudged(rounded()))
        trainer = make_trainer(model, version.arguments(tmp_path))
        trainer.train()
        if version.patched:
            assert_experts_kept_their_kernels(model)
            trainer.save_model(tmp_path / "adapter")
            assert_same_logits(model, peft.PeftModel.from_pretrained(rounded(), tmp_path / "adapter"))
        return outcome_of(trainer)

    assert_same_runs(QWEN3_MOE, run)


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_adapters_are_those_of_the_plain_model(row, tmp_path):
    model = adapted(loaded(row))
    model.save_pretrained(tmp_path)
    expected = peft.get_peft_model_state_dict(adapted(built(row)))
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in expected.items()}
    assert_same_logits(model, peft.PeftModel.from_pretrained(rounded(row), tmp_path))


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_a_saved_model_loads_in_plain_transformers_and_in_4_bits_again(row, tmp_path):
    model = loaded(row, coded_scales=False)
    model.save_pretrained(tmp_path)
    plain = row.auto.from_pretrained(tmp_path, device_map={"": DEVICE})
    assert_same_experts(plain, rounded(row, coded_scales=False))
    assert_same_logits(model, plain)
    with apply_kernels(quantize_experts=True):
        again = row.auto.from_pretrained(tmp_path, device_map={"": DEVICE})
    assert_in_4_bits(again)
    assert_same_experts(again, plain)


@pytest.mark.parametrize(("kind", "coded_scales"), [("nf4", True), slow_unless(False, "fp4", False)])
def test_the_loader_works_in_pieces_and_holds_one_plain_stack_at_a_time(kind, coded_scales, monkeypatch):
    expected, seen, quantise = rounded(GPT_OSS, kind=kind, coded_scales=coded_scales), [], library.quantise
    sizes, stock = [], bitsandbytes.functional.quantize_4bit

    def watched(values, *options):
        assert all(storage.expired() for storage in seen)
        seen.append(torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage()))
        with monkeypatch.context() as inner:
            inner.setattr(
                bitsandbytes.functional,
                "quantize_4bit",
                lambda x, **k: sizes.append(x.numel()) or stock(x, **k),
            )
            return quantise(values, *options)

    monkeypatch.setattr(library, "quantise", watched)
    monkeypatch.setattr(library, "MOST_ELEMENTS", 5 * 1024)
    before = dict(AUTO_QUANTIZER_MAPPING), dict(os.environ)
    model = loaded(GPT_OSS, kind=kind, coded_scales=coded_scales)
    assert len(seen) == 2 and max(sizes) == 5 * 1024
    assert_same_experts(model, expected)
    assert before == (AUTO_QUANTIZER_MAPPING, dict(os.environ))


def test_memory_is_reserved_for_4_bits_alone(monkeypatch):
    from transformers import modeling_utils

    counts = []

    def count(model, device_map, quantizer):
        counts.append(
            sum(
                modeling_utils.get_total_byte_count(
                    model, {**dict.fromkeys(device_map, "x")}, quantizer
                ).values()
            )
        )

    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", count)
    elements = sum(getattr(*place).numel() for place in stacks_in(rounded()))
    loaded()
    assert counts[0] - counts[1] == elements * (4 - 0.5)


def test_the_report_says_what_stayed_in_16_bits():
    model = rounded(precision=torch.bfloat16)
    apply_kernels(model)
    assert f"left {4 * 3 * 64 * 128 * 2 / 2**30:.3g} GiB of experts in 16 bits" in report(model).notes[0]
    assert not report(loaded()).notes


@pytest.mark.parametrize("obstacle", ["no load_in_4bit", "a width", "skipped"])
def test_experts_that_cannot_be_quantised_are_warned_of(obstacle, tmp_path):
    model = built(QWEN3_MOE, **{"moe_intermediate_size": 32} if obstacle == "a width" else {})
    model.save_pretrained(tmp_path)
    with apply_kernels(quantize_experts=True), pytest.warns(UserWarning, match="quantize_experts left"):
        if obstacle == "no load_in_4bit":
            found = QWEN3_MOE.auto.from_pretrained(tmp_path, device_map={"": DEVICE})
        else:
            found = in_4_bits(QWEN3_MOE, model, skipped=[".*experts"] * (obstacle == "skipped"))
    assert_same_experts(found, model)


def test_the_option_is_refused_where_it_cannot_act():
    for call in (lambda **k: apply_kernels(built(QWEN3_MOE), **k), apply_kernels_to_llama):
        with pytest.raises(TypeError, match="as a model loads"):
            call(quantize_experts=True)
    with pytest.raises(TypeError, match="True or False"):
        apply_kernels(quantize_experts="yes")


def test_the_experts_cannot_be_trained_sharded_or_saved_raw(tmp_path):
    model = loaded()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model.get_decoder().layers[0].mlp.experts.requires_grad_()
    with pytest.raises(RuntimeError, match="cannot be sharded"):
        getattr(*stacks_in(model)[0]).data = torch.empty(0)
    with pytest.raises(RuntimeError, match="save_pretrained"):
        safetensors.torch.save_file(model.state_dict(), tmp_path / "raw.safetensors")


def test_transformers_and_pefts_own_code_still_run():
    model, expected = adapted(loaded()), adapted(rounded())
    unpatch(model)
    with launches() as launched:
        torch.testing.assert_close(step(model), step(expected))
    assert not launched["experts_matmul"]
    assert_in_4_bits(model)
    with torch.inference_mode():
        model.set_experts_implementation("eager")
        found, wanted = (each(a_batch()["input_ids"]).logits for each in (model, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_a_merge_is_quantised_again():
    model, plain = (adapted(each).merge_and_unload() for each in (loaded(), rounded()))
    assert_in_4_bits(model)
    for ours, theirs in zip(stacks_in(model), stacks_in(plain), strict=True):
        packed = bitsandbytes.functional.quantize_4bit(getattr(*theirs).data, None, None, 64, True, "nf4")
        assert torch.equal(getattr(*ours), bitsandbytes.functional.dequantize_4bit(*packed))


@pytest.mark.filterwarnings("ignore:kernelgraft. a pickle")
def test_copies_moves_pickles_and_dequantize():
    model, expected = loaded(), rounded()
    clone = copy.deepcopy(model).to("cpu").to(DEVICE)
    assert_in_4_bits(clone)
    getattr(*stacks_in(model)[0]).data.zero_()
    assert not getattr(*stacks_in(model)[0]).any()
    assert_same_experts(clone, expected)
    model.load_state_dict(clone.state_dict(), strict=False)
    assert b"kernelgraft" not in pickle.dumps((clone, clone.state_dict()))
    for plain in (pickle.loads(pickle.dumps(clone)), clone.dequantize()):
        assert {type(getattr(*place)) for place in stacks_in(plain)} == {torch.nn.Parameter}
        assert_same_experts(plain, expected)


@pytest.mark.parametrize("row", ROWS, ids=repr)
@pytest.mark.parametrize("implementation", [slow_unless(False, "grouped_mm"), "batched_mm"])
def test_decoding_dequantises_no_stack(row, implementation, monkeypatch):
    """On a GPU, Transformers' own loop chooses `batched_mm`. In evaluation, bitsandbytes may repack."""
    model, plain = adapted(loaded(row)), adapted(rounded(row))
    apply_kernels(model, strict=True)
    model.set_experts_implementation(implementation)
    settings = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompts, matrix = a_batch()["input_ids"][:, :6], FourBit.matrix

    def only_for_a_matrix(weight, *given):
        assert len(weight.shape) == 2
        return matrix(weight, *given)

    monkeypatch.setattr(FourBit, "matrix", only_for_a_matrix)
    with launches() as launched:
        found = model.generate(prompts, **settings)
    assert launched["experts_route"] >= 3
    assert_experts_kept_their_kernels(model)
    torch.testing.assert_close(found.logits, plain.generate(prompts, **settings).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_verify():
    model = adapted(loaded())
    apply_kernels(model, strict=True)
    assert verify(model, a_batch())


@pytest.mark.parametrize("patched_first", [False, slow_unless(False, True)])
def test_bitsandbytes_own_4_bit_parameters_are_read(patched_first, monkeypatch):
    ours = adapted(loaded(), on_experts=False)
    apply_kernels(ours, strict=True)
    if patched_first:
        with apply_kernels():
            model = adapted(parametrized(), on_experts=False)
    else:
        model = adapted(parametrized(), on_experts=False)
    apply_kernels(model, strict=True)
    monkeypatch.delattr(bitsandbytes.nn.parametrize.Bnb4bitParametrization, "forward")
    assert_bit_identical(step(model), step(ours))
    shapes = [sorted(library.shapes_in(each).values()) for each in (model, ours)]
    assert shapes[0] == shapes[1]
    assert_experts_kept_their_kernels(model)


@pytest.mark.parametrize("row", ROWS, ids=repr)
@pytest.mark.parametrize("load", [loaded, parametrized], ids=lambda load: load.__name__)
def test_layers_drop_their_padding_and_replay(row, load, with_graphs):  # noqa: F811
    skip_if_it_keeps_its_padding(row)
    model = adapted(load(row), on_experts=load is loaded)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    apply_kernels(model, strict=True)
    results = [step(model, right_padded(), autocast=with_graphs) for _ in range(4)]
    assert dropped(model) and replayed(model), str(report(model))
    assert not codes_of(model, "unpad")
    torch.testing.assert_close(results[-1], results[0])


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_generate_replays(row, with_graphs):  # noqa: F811
    skip_if_it_keeps_its_padding(row)
    model, plain = adapted(loaded(row)), adapted(rounded(row))
    apply_kernels(model, strict=True)
    torch.testing.assert_close(forced(model), forced(plain), rtol=1e-4, atol=1e-4)
    assert decoded(model) == (11, 10), report_on(model, "generate")
    assert_experts_kept_their_kernels(model)


@pytest.mark.slow
@pytest.mark.parametrize("on_experts", [False, True])
def test_under_torch_compile(on_experts):
    model = adapted(loaded(), on_experts)
    apply_kernels(model, strict=True)
    expected = step(model)
    torch.compiler.reset()
    model.get_decoder().layers[0].compile(backend="aot_eager")
    with launches() as launched:
        torch.testing.assert_close(step(model), expected)
    assert launched["experts_matmul"] == 4


@pytest.mark.slow
def test_under_kernelgraft_run_and_ddp(tmp_path):
    built(QWEN3_MOE).save_pretrained(tmp_path)
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    words = "-m", "kernelgraft", "run", "--quantize-experts", sys.executable, *launcher, SCRIPT, tmp_path
    settings = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    assert "grouped experts (in 4 bits)" in process.stderr and "grouped LoRA" in process.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert_bit_identical(first, second)
    assert torch.equal(first["experts"].to(DEVICE), rounded().get_decoder().layers[0].mlp.experts.down_proj)
    assert all(x.any() for x in first.values())
