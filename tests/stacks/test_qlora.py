"""LoRA over bitsandbytes' 4-bit layers."""

import copy
from unittest import mock

import pytest
import torch
from support import DEVICE, ON_GPU, launches
from support.guards import codes_left
from support.models import LLAMA, with_lora
from support.quantised import in_4_bits
from support.runs import Version, assert_same_runs, llama_first, outcome_of
from support.steps import a_batch, assert_bit_identical, step, unpatched_copy
from support.training import make_trainer

import kernelgraft
from kernelgraft import apply_kernels, report, verify
from kernelgraft.kernels.ops.linear.four_bit import FourBit

peft, bitsandbytes = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
WIDTHS = {"hidden_size": 64, "intermediate_size": 128}


def quantised(version, row=LLAMA, **options):
    # In 16 bits, values that cross a tight clamp move the unpatched gradients too far to judge by.
    unclamped = {"swiglu_limit": 10.0} if "swiglu_limit" in row.config else {}
    model = Version(precision=version.precision).build(row, **WIDTHS, **unclamped)
    # A nudge comes last, or it would change the codes.
    return version.nudged(in_4_bits(row, model.to(version.precision), version.precision, **options))


def adapted(model, reentrant=False, **settings):
    prepared = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": reentrant})
    return with_lora(prepared, **settings).train()


@llama_first
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_after_prepare_model_for_kbit_training(row, precision):
    def run(version):
        model = version.patch(adapted(quantised(version, row)))
        with launches() as launched:
            results = step(model, autocast=None if precision == torch.float32 else precision)
        assert any(gradient.any() for name, gradient in results.items() if "lora_A" in name)
        if version.patched and row is LLAMA:
            assert not report(model).left
            # The recomputation stops before the last of the seven products.
            assert launched["dequantise"] == 7 + 6 + 7
            assert launched["lora_down_gradient"] == (0 if precision == torch.float32 else 4)
        assert bool(launched["dequantise"]) == version.patched
        return results

    assert_same_runs(row, run, precision)


@pytest.mark.parametrize(("kind", "coded_scales"), [("nf4", False), ("fp4", True)])
def test_dropout_and_reentrant_checkpointing(kind, coded_scales):
    def run(version):
        model = adapted(quantised(version, kind=kind, coded_scales=coded_scales), True, lora_dropout=0.2)
        with launches() as launched:
            results = step(version.patch(model, unpad=False))
        assert launched["dequantise"] == 3 * 7 * version.patched
        return results

    assert_same_runs(LLAMA, run)


def test_a_weight_that_bitsandbytes_has_repacked_is_left_to_it():
    """On some processors it does that in evaluation, and deletes the state's second level."""
    model = in_4_bits(LLAMA, LLAMA.build(hidden_size=64, intermediate_size=128))
    kernelgraft.apply_kernels(model)
    state = model.model.layers[0].mlp.up_proj.weight.quant_state
    state.packing_format_for_cpu = True
    del state.state2
    assert "has repacked" in str(kernelgraft.report(model))


def test_through_trainer_with_adapters_on_some_layers(tmp_path):
    def run(version):
        model = with_lora(quantised(version), target_modules=["q_proj", "up_proj"])
        trainer = make_trainer(model, version.arguments(tmp_path))
        with launches() as launched:
            trainer.train()
        assert bool(launched["dequantise"] and launched["lora_down"]) == version.patched
        return outcome_of(trainer)

    assert_same_runs(LLAMA, run, torch.bfloat16)


def test_inference_keeps_bitsandbytes_kernels_and_training_goes_on_after_it():
    model = adapted(quantised(Version()))
    plain = unpatched_copy(model)
    apply_kernels(model, strict=True)
    # On a GPU the later steps are replayed, which rounds otherwise than the first.
    step(model)
    before = step(model)
    with launches() as launched, torch.no_grad():
        logits = [each(a_batch()["input_ids"], use_cache=False).logits for each in (model, plain)]
    assert "dequantise" not in launched and "norm_forward" in launched
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert_bit_identical(step(model), before)


def test_a_merge_is_followed():
    model = adapted(quantised(Version()))
    apply_kernels(model, strict=True)
    before = step(model)["loss"]
    model.merge_adapter()
    with launches() as launched:
        found = model(**a_batch()).loss
    assert launched["dequantise"] and found != before
    torch.testing.assert_close(found, unpatched_copy(model)(**a_batch()).loss)


def test_a_weight_that_was_repacked_for_the_cpu_falls_back():
    model = adapted(quantised(Version()))
    apply_kernels(model, strict=True)
    step(model)
    state = model.get_base_model().model.layers[0].mlp.up_proj.weight.quant_state
    state.packing_format_for_cpu = True
    del state.state2
    assert ("lora", "weight_format") in codes_left(model)


def test_blocks_that_span_rows_fall_back():
    model = adapted(in_4_bits(LLAMA, LLAMA.build(**LLAMA.shallow, hidden_size=64, intermediate_size=80)))
    expected = step(model)
    apply_kernels(model, strict=True)
    assert ("lora", "weight_format") in codes_left(model) and "blocks of 64" in str(report(model))
    torch.testing.assert_close(step(model), expected)


def test_another_quantised_layer_falls_back():
    model = LLAMA.build(**LLAMA.shallow)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = bitsandbytes.nn.Linear8bitLt(*reversed(mlp.up_proj.weight.shape), False, False).to(DEVICE)
    apply_kernels(model, strict=True)
    assert ("activation", "module") in codes_left(model) and "Linear8bitLt" in str(report(model))


def test_a_replaced_forward_of_bitsandbytes_runs(monkeypatch):
    model = adapted(quantised(Version()))
    apply_kernels(model, strict=True)
    before, stock = step(model)["loss"], bitsandbytes.nn.Linear4bit.forward
    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "forward", lambda self, x: 2 * stock(self, x))
    with launches() as launched:
        assert step(model)["loss"] != before
    assert "dequantise" not in launched and ("lora", "replaced") in codes_left(model)


def test_verify_and_a_copy():
    model = adapted(quantised(Version()))
    apply_kernels(model, strict=True)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
        assert verify(model, a_batch())
        real = FourBit.matrix
        with mock.patch.object(FourBit, "matrix", lambda *args: 1.02 * real(*args)):
            assert not all(part.ok for part in verify(model, a_batch()).parts)
    assert_bit_identical(step(copy.deepcopy(model)), step(model))
