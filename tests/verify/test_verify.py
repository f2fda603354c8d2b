import contextlib
import copy
import importlib
import os
import pkgutil
import random
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers
from support import DEVICE, ON_GPU
from support.faults import caught, every_gradient_scaled, kernel_functions, one_percent_off, scaled_by
from support.graphs import with_graphs  # noqa: F401
from support.models import (
    GLM5_NEXT,
    HYPER_MODELS,
    LEADS,
    LLAMA,
    NEMOTRON,
    NEMOTRON_H,
    PAD,
    QWEN3_NEXT,
    slow_unless,
    with_lora,
)
from support.steps import a_batch, assert_bit_identical, collate, right_padded
from support.training import arguments, logged_losses, make_trainer

import kernelgraft
from kernelgraft import apply_kernels, report, verify
from kernelgraft.kernels.ops.attention.autograd import PackedAttentionFunction
from kernelgraft.kernels.ops.linear.adapters import ByKernels, ByPyTorch
from kernelgraft.kernels.ops.linear.autograd import LinearGroupFunction, MLPFunction
from kernelgraft.kernels.ops.loss.autograd import LinearCrossEntropyFunction
from kernelgraft.kernels.ops.norm.autograd import NormFunction
from kernelgraft.kernels.ops.rope import RopeFunction
from kernelgraft.kernels.runtime import device, recompute
from kernelgraft.kernels.runtime.function import OpFunction
from kernelgraft.kernels.runtime.torch_private import function_mode_count, in_backward_pass
from kernelgraft.step.graphs.layer import LayerGraphs
from kernelgraft.swaps import norm
from kernelgraft.trainer import first_batch
from kernelgraft.verify import api, whole

FAMILIES = [*LEADS, NEMOTRON_H, GLM5_NEXT]
FAULTS = {torch.bfloat16: 1.02, torch.float32: 1.001}
every_precision = pytest.mark.parametrize("dtype", FAULTS, ids=["bf16", "fp32"])


def under(dtype):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16)


def test_verify_stays_the_function_when_its_modules_are_imported():
    package = importlib.import_module("kernelgraft.verify")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"kernelgraft.verify.{module.name}")
    assert kernelgraft.verify is package.verify is api.verify


def test_every_autograd_function_of_an_op_has_a_reference():
    bare = torch.autograd.Function.__subclasses__()
    assert [cls for cls in bare if cls.__module__.startswith("kernelgraft.kernels.")] == [OpFunction]
    for function in kernel_functions():
        assert "reference" in vars(function) and {"info", "info_for"} & vars(function).keys(), function


@pytest.mark.parametrize(
    ("function", "position", "module", "switch"),
    [
        (MLPFunction, 6, "model.layers.0.mlp", "activation"),
        (LinearGroupFunction, 4, "model.layers.0.self_attn", "attention"),
        (RopeFunction, 1, "model.layers.0.self_attn", "rope"),
        (LinearCrossEntropyFunction, 1, "LlamaForCausalLM", "fused_loss"),
    ],
)
def test_a_wrong_gradient_is_traced_to_its_module(function, position, module, switch):
    with one_percent_off(function, position):
        verdict = verify(LLAMA.build(), a_batch())
    assert (bool(verdict), verdict.module, verdict.switch) == (False, module, switch)
    assert f"{switch}=False" in str(verdict)


def test_bf16_with_dropout_passes():
    model = with_lora(NEMOTRON.build(dtype=torch.bfloat16, attention_dropout=0.2), lora_dropout=0.3)
    with torch.autocast(DEVICE, torch.bfloat16):
        verdict = verify(model, a_batch())
    assert str(verdict).startswith("match")


@pytest.mark.parametrize("patched", [False, True])
def test_everything_is_left_as_it_was(patched):
    model = LLAMA.build(attention_dropout=0.1).eval()
    if patched:
        apply_kernels(model, rope=False)
    gradient = model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    state, before = torch.get_rng_state(), report(model)

    assert verify(model, a_batch())

    assert report(model) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert_bit_identical(model.state_dict(), weights)


def test_a_batch_with_nothing_to_learn_is_refused():
    batch = a_batch()
    batch["labels"].fill_(-100)
    with pytest.raises(ValueError, match="unpatched model's loss is not finite"):
        verify(LLAMA.build(), batch)


def test_a_mismatch_is_checked_against_further_draws_of_the_noise(monkeypatch):
    draw, seeds = whole.Comparison._draw, []

    def unlucky_at_first(self, seed):
        seeds.append(seed)
        luck = 1e-3 if seed < whole.FIRST_DRAWS else 1
        return {name: luck * moved for name, moved in draw(self, seed).items()}

    monkeypatch.setattr(whole.Comparison, "_draw", unlucky_at_first)
    assert verify(LLAMA.build(), a_batch())
    assert len(seeds) > whole.FIRST_DRAWS


@pytest.mark.slow
def test_the_cpus_softmax_over_a_real_vocabulary_is_not_blamed_on_the_fused_loss():
    model = LLAMA.build(vocab_size=150_000, num_hidden_layers=1)
    model.lm_head.weight.data *= 5
    verdict = verify(model, a_batch(1))
    assert verdict, verdict


@pytest.mark.parametrize("path", [contextlib.nullcontext, device.reference_only], ids=["kernels", "pytorch"])
def test_the_cpus_matmul_of_few_rows_over_a_real_vocabulary_is_not_blamed_on_the_fused_loss(path):
    """The fused loss drops the rows without a label, and a CPU sums so few term by term."""
    model, batch = LLAMA.build(vocab_size=50_000, num_hidden_layers=1), a_batch(1)
    # As in a pretrained head, the rare tokens' rows have much in common.
    model.lm_head.weight.data[PAD:] += 0.1 * model.lm_head.weight.data[0].sign()
    batch["labels"][:, :-2] = -100
    with path():
        verdict = verify(model, batch)
    assert verdict, verdict


@pytest.mark.usefixtures("with_fast_dots")
@pytest.mark.parametrize("fault", [1.0, 1.5])
def test_attention_is_not_blamed_for_taking_its_gradients_from_its_rounded_output(fault):
    """FlashAttention does too. It shows where all keys have much in common, and all values."""
    model = LLAMA.build(num_hidden_layers=1, attention_bias=True)
    for name in ("k_proj", "v_proj"):
        getattr(model.model.layers[0].self_attn, name).bias.data += 6
    model.model.rotary_emb.inv_freq.zero_()
    with under(torch.bfloat16), scaled_by(fault, PackedAttentionFunction, 0):
        verdict = verify(model, right_padded())
    (part,) = (part for part in verdict.parts if part.switch == "unpad")
    assert part.ok == (fault == 1), part


def test_a_match_takes_five_steps():
    model, steps = LLAMA.build(num_hidden_layers=1), []
    apply_kernels(model, cuda_graphs=False)
    model.model.register_forward_pre_hook(lambda *_: steps.append(None))
    assert verify(model, a_batch(1))
    assert len(steps) == 5


# Sharpness


@every_precision
@pytest.mark.parametrize(
    ("row", "lora"),
    [slow_unless(row is LLAMA, row, lora) for row in FAMILIES for lora in (False, True)],
    ids=str,
)
def test_a_small_fault_in_any_gradient_of_any_op_is_caught(row, lora, dtype):
    """Each op is judged alone, so one step with every fault shows what a step for each would."""
    clamp = {"swiglu_limit": 10.0} if "swiglu_limit" in row.config else {}
    found = {}
    # In bf16, rounding may blur a gradient of a few sums, as the sinks' or a site's, as much as the fault.
    for rows in (8, 12, 16) if row in HYPER_MODELS and dtype == torch.bfloat16 else (8,):
        with under(dtype), every_gradient_scaled(FAULTS[dtype]):
            verdict = verify(row.build(lora=lora, **clamp), a_batch(rows))
        found = {name: is_caught or found.get(name, False) for name, is_caught in caught(verdict).items()}
        if all(found.values()):
            break
    assert len(found) >= 8
    assert all(found.values()), "; ".join(name for name in found if not found[name])


@every_precision
def test_a_fault_in_the_adapters_small_share_of_a_gradient_is_caught_on_a_fresh_adapter(dtype):
    def scaled(real):
        def input_gradient(self, saved, dlows, dx, accumulate):
            real(self, saved, [FAULTS[dtype] * dlow for dlow in dlows], dx, accumulate)

        return input_gradient

    model = with_lora(LLAMA.build(hidden_size=256, num_hidden_layers=1), r=16, lora_alpha=32)
    fresh = [p.detach().zero_() for name, p in model.named_parameters() if "lora_B" in name]
    with contextlib.ExitStack() as faults, under(dtype):
        assert "matrices of zeros" in str(verify(model, a_batch(8)))
        for kind in (ByKernels, ByPyTorch):
            faults.enter_context(mock.patch.object(kind, "input_gradient", scaled(kind.input_gradient)))
        verdict = verify(model, a_batch(8))
    assert not verdict and "through the adapters" in str(verdict)
    assert not any(b.any() for b in fresh)


def test_a_fault_between_the_ops_is_found_in_the_whole_model(monkeypatch):
    model = LLAMA.build()
    apply_kernels(model)
    monkeypatch.setattr(norm, "epsilon_of", lambda module: 1e-3)
    verdict = verify(model, a_batch())
    assert all(part.ok for part in verdict.parts)
    assert (verdict.ok, verdict.module, verdict.switch) == (False, "model.layers.0.input_layernorm", "norm")


def pool_of_rows():
    """The first three tokens tell the rest, so a model can learn them by heart."""
    draws = random.Random(0)
    return [[3 + i, *draws.choices(range(3, PAD), k=23)] for i in range(6)]


def seeded_batch(seed, rows):
    draws = random.Random(seed)
    chosen = [row[: draws.randint(5, len(row))] for row in draws.sample(rows, draws.randint(1, 4))]
    batch = collate([{"input_ids": row, "labels": [-100] * 3 + row[3:]} for row in chosen])
    return {name: value.to(DEVICE) for name, value in batch.items()}


def fit(model, rows, goal):
    tokens = torch.tensor(rows, device=DEVICE)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(1000):
        if (loss := model(tokens, labels=tokens, use_cache=False).loss) < goal:
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError(f"the loss stays at {loss}")


def with_fresh_lora(model):
    model = with_lora(model)
    for name, parameter in model.named_parameters():
        parameter.data *= 0 if "lora_B" in name else 1
    return model


@every_precision
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize(
    ("row", "fitted"),
    [slow_unless(row is LLAMA and fitted, row, fitted) for row in FAMILIES for fitted in (False, True)],
    ids=str,
)
def test_there_is_no_false_alarm(row, fitted, lora, dtype, request):
    """On a GPU and with `--slow`, each family gets 104 batches."""
    model, rows = row.build(), pool_of_rows()
    if fitted:
        fit(model, rows, goal=1e-3)
    model = with_fresh_lora(model) if lora else model
    apply_kernels(model)
    for seed in range(13 if ON_GPU and request.config.getoption("slow") else 1):
        with under(dtype):
            verdict = verify(model, seeded_batch(seed + 100 * lora + 200 * (dtype == torch.float32), rows))
        assert verdict, f"seed {seed}: {verdict}"


SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
downloads = pytest.mark.skipif(
    os.environ.get("KERNELGRAFT_TEST_DOWNLOADS") != "1", reason="downloads a model"
)


def smol_lm():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL_LM, dtype=torch.float32).to(DEVICE)


def prose(seed):
    """An odd seed repeats its phrases and labels the last repeat, which the model predicts well."""
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained(SMOL_LM), random.Random(seed)
    tokens, rows = tokenizer(" ".join(topics["specialnames"].split()[:3000])).input_ids, []
    for _ in range(draws.randint(1, 3)):
        start, length = draws.randrange(len(tokens) - 24), draws.randint(3, 8)
        row = tokens[start : start + length] * 3 if seed % 2 else tokens[start : start + 3 * length]
        prompt = 2 * length if seed % 2 else 1
        rows.append({"input_ids": row, "labels": [-100] * prompt + row[prompt:]})
    return {name: value.to(DEVICE) for name, value in collate(rows).items()}


@downloads
@every_precision
def test_a_small_fault_is_caught_and_named_in_a_pretrained_model(dtype):
    with under(dtype), every_gradient_scaled(FAULTS[dtype]):
        verdict = verify(smol_lm(), prose(0))
    found = caught(verdict)
    assert len(found) >= 8
    assert all(found.values()), "; ".join(name for name in found if not found[name])
    assert (verdict.module, verdict.switch) == ("model.layers.0.input_layernorm", "norm")


@downloads
@every_precision
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_there_is_no_false_alarm_in_a_pretrained_model(lora, dtype, request):
    """With `--slow`, it gets 100 batches. LoRA's 16-bit kernels take the interpreter minutes for each."""
    model = with_fresh_lora(smol_lm()) if lora else smol_lm()
    apply_kernels(model)
    batches = 4 if lora and dtype == torch.bfloat16 else 32
    for seed in range(batches if request.config.getoption("slow") else 1):
        with under(dtype):
            verdict = verify(model, prose(seed + 100 * lora + 200 * (dtype == torch.float32)))
        assert verdict and not verdict.unchecked, f"seed {seed}: {verdict}"


# The path that training takes


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_fault_in_the_recomputed_norm_is_caught(reentrant, monkeypatch):
    model = LLAMA.build()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    with under(torch.bfloat16):
        assert verify(model, a_batch())
        # Under checkpointing the layer is recomputed, and the norm has no recipe of its own.
        real = recompute._recipe if reentrant is None else None
        faulty = mock.patch.object(
            recompute, "_recipe", lambda op, *rest: real(lambda *a, **k: 1.02 * op(*a, **k), *rest)
        )
        with faulty if real else scaled_by(1.02, NormFunction, 0):
            verdict = verify(model, a_batch())
    assert not verdict
    assert verdict.module == ("model.layers.0.self_attn" if real else "model.layers.0.input_layernorm")


def test_the_ops_are_judged_on_the_rows_that_training_gives_them():
    batch, shapes, real = right_padded(), [], NormFunction.forward
    noting = staticmethod(lambda ctx, x, *args: shapes.append(x.shape[0]) or real(ctx, x, *args))
    with mock.patch.object(NormFunction, "forward", noting):
        assert verify(LLAMA.build(), batch)
    assert set(shapes) == {1}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_fault_in_a_replay_is_caught(with_graphs, checkpointing):  # noqa: F811
    model = with_lora(LLAMA.build(use_cache=False), lora_dropout=0.1 * ON_GPU)
    if checkpointing:
        model.gradient_checkpointing_enable()
    real = LayerGraphs.backward

    def backward(self, inputs, incoming, *args, **kwargs):
        # The check at the first capture would see it, and end the replays.
        factor = 1.02 if in_backward_pass() else 1
        return real(self, inputs, [factor * x for x in incoming], *args, **kwargs)

    with under(with_graphs):
        verdict = verify(model, a_batch())
        assert verdict and verdict.parts[-1].switch == "cuda_graphs", verdict
        with mock.patch.object(LayerGraphs, "backward", backward):
            verdict = verify(model, a_batch())
    assert (verdict.ok, verdict.module, verdict.switch) == (False, "base_model.model.model", "cuda_graphs")


def test_float16_without_a_scaler():
    model = LLAMA.build()
    with torch.autocast(DEVICE, torch.float16):
        verdict = verify(model, a_batch() | {"num_items_in_batch": torch.tensor(10**5, device=DEVICE)})
    assert verdict, verdict


# What it says, and what it leaves


def test_the_verdict_says_how_finely_it_saw():
    with under(torch.bfloat16):
        text = str(verify(LLAMA.build(), a_batch()))
    assert "each alone: their scale is right to 0.78%" in text
    assert "the whole model against Transformers' code: right to" in text
    assert "run it in plain float32" in text
    assert "float32" not in str(verify(LLAMA.build(num_hidden_layers=1), a_batch(1)))


def test_the_verdict_says_when_no_kernel_ran():
    model = LLAMA.build().cpu()
    with device.reference_only():
        assert "not checked: the Triton kernels, since none ran" in str(verify(model, a_batch()))


def test_a_float64_model_is_refused():
    with pytest.raises(ValueError, match="no kernel would run, because the model is in float64"):
        verify(LLAMA.build(dtype=torch.float64), a_batch())


def test_large_logits_are_never_made_and_the_verdict_says_so(monkeypatch):
    monkeypatch.setattr(api, "GIB", 0)
    model, recomputed = LLAMA.build(use_cache=False), []
    model.model.layers[0].input_layernorm.register_forward_pre_hook(
        lambda *_: recomputed.append(in_backward_pass())
    )
    attributes = set(vars(model.model.layers[0]))
    with mock.patch("torch.nn.functional.cross_entropy", wraps=torch.nn.functional.cross_entropy) as loss:
        apply_kernels(model)
        loss.reset_mock()
        verdict = verify(model, a_batch())
    assert verdict and "not checked: the fused loss against Transformers' own" in str(verdict)
    # Only the op's own reference, which takes a chunk of the scored rows.
    assert all(len(call.args[0]) < a_batch()["labels"].numel() for call in loss.call_args_list)
    assert sum(recomputed) == 1 + whole.FIRST_DRAWS
    assert set(vars(model.model.layers[0])) == attributes


def test_an_optimizer_in_the_backward_pass_does_not_step():
    model = LLAMA.build()
    weights = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "data", p.data - p.grad))
    with scaled_by(-1, NormFunction, 2):
        assert not verify(model, a_batch())
    assert_bit_identical(model.state_dict(), weights)


def test_embeddings_that_have_a_graph():
    model, batch = LLAMA.build(), a_batch()
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    verdict = verify(model, batch)
    assert verdict and "inputs_embeds" in [difference.name for difference in verdict.differences]
    assert "not checked: the gradient of model.embed_tokens.weight, which is zero" in str(verdict)
    batch["inputs_embeds"].sum().backward()


@pytest.mark.parametrize("call", [1, 2, 4, 5])
def test_ctrl_c_leaves_nothing_behind(call):
    # The oldest Transformers cannot make a cache for this model without a linear layer.
    model = QWEN3_NEXT.build(num_hidden_layers=1, layer_types=["full_attention"], use_cache=False)
    calls = []
    parameters, forward = list(map(id, model.parameters())), vars(NormFunction)["forward"]

    def interrupt(*_):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt

    with (
        model.model.layers[0].mlp.gate.register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        verify(model, a_batch(1))
    assert function_mode_count() == 0
    assert vars(NormFunction)["forward"] is forward
    assert list(map(id, model.parameters())) == parameters


# Trainer

VERIFYING = {"kernelgraft_config": {"verify": True}, "max_steps": 2}


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_verifies_its_first_batch_once_and_trains_as_it_would(bf16, tmp_path, capsys):
    def losses(**settings):
        model = with_lora(LLAMA.build(**LLAMA.shallow), lora_dropout=0.1)
        settings |= {"bf16": bf16, "gradient_accumulation_steps": 2, "eval_on_start": True, "max_steps": 2}
        trainer = make_trainer(model, arguments(tmp_path, checkpointing=True, **settings))
        trainer.train()
        assert "compute_loss" not in vars(trainer)
        return logged_losses(trainer)

    assert losses(**VERIFYING) == pytest.approx(losses(), rel=1e-3 * ON_GPU)
    text = capsys.readouterr().err
    assert text.count("verified the first batch. match") == 1
    assert f"scale is right to {'0.78' if bf16 else '0.01'}%" in text


def test_trainer_stops_on_a_mismatch_before_any_update(tmp_path):
    model = LLAMA.build()
    weights = copy.deepcopy(model.state_dict())
    trainer = make_trainer(model, arguments(tmp_path, **VERIFYING))
    with one_percent_off(RopeFunction, 0), pytest.raises(RuntimeError, match=r"stops this job.*rope=False"):
        trainer.train()
    assert_bit_identical(model.state_dict(), weights)


def test_a_trainer_that_cannot_be_verified_says_so(tmp_path):
    trainer = make_trainer(LLAMA.build(), arguments(tmp_path, **VERIFYING))
    trainer.training_step = lambda model, inputs, *_: model(**inputs).loss.detach()
    with pytest.raises(RuntimeError, match="never calls compute_loss"):
        trainer.train()


def test_verify_must_be_true_or_false(tmp_path):
    with pytest.raises(TypeError, match="verify must be true or false"):
        arguments(tmp_path, kernelgraft_config='{"verify": "yes"}')


def test_a_sharded_job_is_refused(tmp_path):
    trainer = make_trainer(LLAMA.build(), arguments(tmp_path, **VERIFYING))
    with (
        mock.patch.object(first_batch, "is_sharded"),
        pytest.raises(ValueError, match="cannot run under FSDP"),
    ):
        trainer.train()
