"""Under the leanest plan, every layer is recomputed, offloaded and run in tiles, and gives the same step."""

import gc
import weakref
from collections import Counter

import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from support import DEVICE, ON_GPU, launches
from support.graphs import codes_of, decoder_of, dropped, report_on
from support.memory import Peak, budget_of, history_of
from support.models import (
    BERT,
    DEEPSEEK_V4,
    GEMMA3,
    GEMMA4,
    GLM5_NEXT,
    GPT_OSS,
    HY_V4,
    LIKE_LLAMA,
    LLAMA,
    MAMBA_MODELS,
    NEMOTRON,
    NEMOTRON_H,
    QWEN3_NEXT,
    QWEN3_VL,
    QWEN4_MOE,
    slow_unless,
    with_lora,
)
from support.older import skip_if_it_keeps_its_padding
from support.quantised import in_4_bits
from support.steps import Expected, assert_bit_identical, batch_of, step, unpatched_copy
from support.training import arguments, make_trainer
from torch.utils._python_dispatch import TorchDispatchMode

import kernelgraft
from kernelgraft.kernels.runtime import device
from kernelgraft.step.decoder import release_graphs
from kernelgraft.step.memory import host, offload, tiles
from kernelgraft.swaps.attention import head_groups

pytestmark = [pytest.mark.filterwarnings("ignore::FutureWarning"), pytest.mark.usefixtures("ops_in_pytorch")]
FAMILIES = [LLAMA, NEMOTRON_H, QWEN3_NEXT, DEEPSEEK_V4]
OTHERS = [NEMOTRON, GLM5_NEXT, HY_V4, QWEN4_MOE, GEMMA3, GEMMA4, GPT_OSS, QWEN3_VL, *MAMBA_MODELS[1:3]]
THREE = {"num_hidden_layers": 3}


def uneven():
    return batch_of("1" * 22, "1" * 5 + "0" * 17, "1" * 11 + "0" * 11)


def full(width=20):
    return batch_of("1" * width, "1" * width)


def leanest(model, **switches):
    kernelgraft.apply_kernels(model, **{"offload": True, "cuda_graphs": False} | switches)
    return model


def assert_was_leanest(model, card):
    *others, last = card.plan.policies
    assert card.plan.tile and last.recomputes and all(policy.offloads for policy in others)
    assert budget_of(model).pinned.bytes >= len(others) * host.BLOCK_BYTES
    assert not codes_of(model, "offload"), report_on(model, "offload")


def assert_same_step(model, batch):
    """Without `Expected`'s shared choices of experts, under which no tiles run."""
    Expected(model, batch).assert_met_in(step(model, batch))


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_work(model, work):
    """`work` runs any passes, and leaves gradients. It is judged in float32, against the unpatched model."""
    results = []
    for each in (unpatched_copy(model), model):
        each.zero_grad()
        work(each)
        results.append(gradients_of(each))
    assert results[0].keys() == results[1].keys() and results[0]
    for name, expected in results[0].items():
        assert (results[1][name] - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize(
    ("lora", "batch"),
    [
        slow_unless(lora == (batch is uneven), lora, batch)
        for lora in (False, True)
        for batch in (uneven, full)
    ],
)
@pytest.mark.parametrize("row", [slow_unless(row in FAMILIES, row) for row in FAMILIES + OTHERS], ids=repr)
def test_the_step_is_the_unpatched_models(row, lora, batch, card):
    skip_if_it_keeps_its_padding(row)
    model = leanest(row.build(lora=lora))
    assert_same_step(model, batch())
    assert_was_leanest(model, card)
    assert bool(dropped(model)) == (batch is uneven)


@pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in FAMILIES], ids=repr)
def test_on_the_kernels(row, card):
    skip_if_it_keeps_its_padding(row)
    model = leanest(row.build(lora=row is LLAMA))
    with launches() as launched:
        assert_same_step(model, batch_of("1" * 14, "1" * 5 + "0" * 9))
    row.assert_kernels_ran(launched)
    assert_was_leanest(model, card)


@pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in FAMILIES], ids=repr)
def test_4_bit_weights(row, card):
    skip_if_it_keeps_its_padding(row)
    model = in_4_bits(row, row.build(hidden_size=64, **{"intermediate_size": 128} if row is LLAMA else {}))
    model = leanest(with_lora(model).train())
    assert_same_work(model, lambda each: each(**uneven()).loss.backward())
    assert_was_leanest(model, card)


@pytest.mark.parametrize("in_nf4", [False, True], ids=["plain", "in 4 bits"])
@pytest.mark.parametrize("ops", ["reference", pytest.param("kernels", marks=pytest.mark.slow)])
def test_adapters_on_the_experts(ops, in_nf4, card):
    row = next(row for row in LIKE_LLAMA if row.model_type == "qwen3_moe")
    model = row.build(hidden_size=64, intermediate_size=64, moe_intermediate_size=64)
    if in_nf4:
        with kernelgraft.apply_kernels(quantize_experts=True):
            model = in_4_bits(row, model)
    targets = {
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    model = leanest(with_lora(model, **targets).train())
    assert_same_work(model, lambda each: each(**uneven()).loss.backward())
    assert_was_leanest(model, card)
    assert any("experts" in name for name in gradients_of(model))


@pytest.mark.parametrize("row", [slow_unless(row is QWEN3_NEXT, row) for row in FAMILIES[:3]], ids=repr)
def test_documents_that_are_packed_into_one_row(row, card):
    skip_if_it_keeps_its_padding(row)
    model, tokens = row.build(use_cache=False), full(30)["input_ids"][:1]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in (11, 19)])[None]
    batch = {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": tokens.masked_fill(positions == 0, -100),
    }
    # Unpatched, a recurrence would read across the documents.
    expected = step(leanest(model, offload=False), batch)
    torch.testing.assert_close(step(leanest(model), batch), expected, rtol=1e-4, atol=1e-5)
    assert_was_leanest(model, card)


def test_rows_that_share_a_prefix(with_graphs, card):
    model, batch = leanest(LLAMA.build()), uneven()
    batch["input_ids"][1:, :5] = batch["input_ids"][0, :5]
    assert_same_step(model, batch)
    assert_was_leanest(model, card)
    assert history_of(model).shared


def test_an_encoder(card):
    model = leanest(BERT.build())
    assert_same_step(model, uneven())
    assert_was_leanest(model, card)


def test_under_autocast(card):
    model, batch = leanest(LLAMA.build()), uneven()
    Expected(model, batch, autocast=torch.bfloat16).assert_met_in(step(model, batch, autocast=torch.bfloat16))
    assert_was_leanest(model, card)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_the_routers_loss_and_recorded_outputs(checkpointing, card):
    skip_if_it_keeps_its_padding(QWEN3_NEXT)
    model = QWEN3_NEXT.build(output_router_logits=True, output_hidden_states=True, router_aux_loss_coef=10.0)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    outputs = []

    def work(each):
        outputs.append(each(**full()))
        outputs[-1].loss.backward()

    assert_same_work(leanest(model), work)
    assert_was_leanest(model, card)
    torch.testing.assert_close(
        *((*out.router_logits, *out.hidden_states) for out in outputs), rtol=1e-3, atol=1e-4
    )


class Counted(TorchDispatchMode):
    multiplications = attentions = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("mm.", "addmm.")):
            left, right = [x for x in args if torch.is_tensor(x)][-2:]
            self.multiplications += left.numel() * right.shape[1]
        self.attentions += "scaled_dot_product" in func.__name__ and "backward" not in func.__name__
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("ops", ["reference", pytest.param("kernels", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "row", [slow_unless(row is LLAMA, row) for row in (LLAMA, GEMMA3, QWEN3_NEXT)], ids=repr
)
def test_tiles_add_no_matmul(row, ops, card):
    skip_if_it_keeps_its_padding(row)
    model, counts = row.build(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for offloads in (False, True):
        step(leanest(model, offload=offloads), full())
        with Counted() as counted:
            step(model, full())
        counts.append(counted.multiplications)
    assert card.plan.tile and counts[0] == counts[1] > 0


def test_two_forward_passes_before_one_backward(card):
    def work(each):
        first, second = each(**uneven()).loss, each(**full(30)).loss
        third = each(**full(13)).loss
        (first + 2 * third).backward()
        # Its blocks have not been given to the pass in between.
        each(**uneven()).loss.backward()
        second.backward()

    model = leanest(LLAMA.build(**THREE))
    assert_same_work(model, work)
    assert history_of(model).fitted == 4


def test_a_retained_graph_survives_later_steps(card):
    def work(each):
        loss = each(**full(60)).loss
        loss.backward(retain_graph=True)
        each(**uneven()).loss.backward()
        loss.backward()
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            loss.backward()

    model = leanest(LLAMA.build(**THREE))
    assert_same_work(model, work)
    assert card.planned[0].plan.policies[0].keeps_attention


def test_a_backward_pass_that_stops_short_leaves_no_copy_under_way(card):
    model = leanest(LLAMA.build(**THREE))
    weight = model.model.layers[1].mlp.up_proj.weight
    expected = step(model, full())["model.layers.1.mlp.up_proj.weight"]
    assert_bit_identical(torch.autograd.grad(model(**full()).loss, weight)[0], expected)
    assert_same_step(model, uneven())


def test_a_buffer_that_is_refilled_before_the_backward_pass(card):
    model, batch = leanest(LLAMA.build(**THREE)), full()
    embeddings = model.model.embed_tokens(batch.pop("input_ids")).detach()
    expected = step(model, batch | {"inputs_embeds": embeddings.clone()})
    loss = model(**batch, inputs_embeds=embeddings).loss
    embeddings.normal_()
    loss.backward()
    assert_bit_identical({"loss": loss.detach(), **gradients_of(model)}, expected)


def test_a_tensor_that_changes_while_it_is_copied_is_an_error(card):
    offloader, x = offload.Offloader(host.PinnedPool(torch.device(DEVICE))), torch.ones(99, device=DEVICE)
    get = offloader.store(x)
    x += 1
    offloader.finish()
    with pytest.raises(RuntimeError, match="in-place"):
        get()


@pytest.mark.skipif(ON_GPU, reason="a real race would write to other tests' memory")
@pytest.mark.parametrize("leaving", [True, False])
def test_these_tests_see_a_missing_wait(leaving, card, monkeypatch):
    start = offload.Offloaded._start

    def careless(self, x, to_host):
        start(self, x, to_host)
        if to_host == leaving:
            self.moving = self.moving[0], lambda: None

    monkeypatch.setattr(offload.Offloaded, "_start", careless)
    model = leanest(LLAMA.build(**THREE))
    with pytest.raises(AssertionError, match="is off by"):
        assert_same_step(model, full())
    budget_of(model).pinned.stream.queue.clear()
    card.faults.clear()


def test_weights_changed_before_the_backward_pass_are_an_error_as_in_pytorch(card):
    model = leanest(LLAMA.build())
    loss = model(**full()).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="in-place"):
        loss.backward()


def test_modes_that_are_switched_before_the_backward_pass(card):
    """Unpatched and without checkpointing, the backward pass takes no notice."""
    model = leanest(with_lora(LLAMA.build(), lora_dropout=0.3))
    expected = step(model, full())
    torch.manual_seed(2)
    loss = model(**full()).loss
    model.eval()
    loss.backward()
    assert_bit_identical({"loss": loss.detach(), **gradients_of(model)}, expected)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("kernels", ["reference", pytest.param("kernels", marks=pytest.mark.slow)])
def test_dropout_in_tiles_draws_the_same_masks_in_both_passes(kernels, card, monkeypatch):
    model = leanest(with_lora(LLAMA.build(attention_dropout=0.2), lora_dropout=0.3))
    found, drawn = step(model, full(50)), torch.rand(4, device=DEVICE)
    assert_was_leanest(model, card)
    # The same tiles, with nothing recomputed.
    monkeypatch.setattr(tiles, "checkpoint", lambda function, *inputs, **_: function(*inputs))
    monkeypatch.setattr(tiles, "_from_the_layers_checkpoint", lambda _: torch.enable_grad())
    card.host = 0
    budget_of(model).pinned = None
    torch.testing.assert_close(found, step(model, full(50)), rtol=1e-4, atol=1e-6)
    assert_bit_identical(drawn, torch.rand(4, device=DEVICE))


def test_a_gradients_hooks_fire_once_and_see_all_of_it(card):
    model, calls, seen = leanest(LLAMA.build()), Counter(), {}
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda gradient, name=name: seen.update({name: gradient.clone()}))
        parameter.register_hook(lambda _, name=name: calls.update([name]))
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.update([name]))
    model(**uneven()).loss.backward()
    assert card.plan.tile and set(calls.values()) == {2}
    assert_bit_identical(seen, gradients_of(model))


def test_reading_the_padding_and_the_cache(card):
    def work(each):
        output = each(**uneven())
        (output.loss + output.logits.mean() + output.past_key_values.layers[0].keys.mean()).backward()

    model = leanest(LLAMA.build(use_cache=True))
    assert_same_work(model, work)
    assert_was_leanest(model, card)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_sdpas_output_is_offloaded_for_long_rows_and_not_recomputed(autocast, card):
    # In float32, a GPU has no fused kernel for grouped heads.
    model, batch = leanest(LLAMA.build(num_key_value_heads=4)), full(50)
    expected = Expected(model, batch, autocast=autocast)
    with Counted() as counted:
        found = step(model, batch, autocast=autocast)
    expected.assert_met_in(found)
    assert [policy.keeps_attention for policy in card.plan.policies] == [True, False]
    assert counted.attentions == 3


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_in_tiles_sdpa_takes_long_rows_a_few_heads_at_a_time(key_heads, packs, card, monkeypatch):
    monkeypatch.setattr(head_groups, "LEAST_LENGTH", 50)
    batch = full(50)
    if packs:
        monkeypatch.setattr(device, "lacks_fast_dots", lambda *_: True)
        batch = batch_of("1" * 50 + "0" * 20, "1" * 50 + "0" * 20)
    model = leanest(LLAMA.build(num_key_value_heads=key_heads))
    expected = Expected(model, batch, autocast=torch.bfloat16)
    with Counted() as counted:
        found = step(model, batch, autocast=torch.bfloat16)
    expected.assert_met_in(found)
    # The first layer's are offloaded, and the second's recomputed.
    # By document, the keys are repeated for each of the four heads.
    assert counted.attentions == 3 * (4 if packs else key_heads) and bool(dropped(model)) == packs


def test_the_output_of_our_attention_kernels_is_too(card, with_fast_dots):
    model, batch = leanest(LLAMA.build()), batch_of("1" * 49 + "0")
    with launches() as launched:
        assert_same_step(model, batch)
    # Each layer's forward and backward pass, and the last layer's recomputation.
    assert launched["attention_by_query"] == 5


def test_pinned_memory_stops_growing_and_is_given_back(card):
    model = leanest(LLAMA.build(**THREE))
    gc.disable()
    try:
        step(model, full(40))
        pool = weakref.ref(budget_of(model).pinned)
        most = pool().bytes
        for width in (9, 40, 23):
            loss = model(**full(width)).loss
            assert len(pool().unused) * host.BLOCK_BYTES < most
            loss.backward()
            assert pool().bytes == most == len(pool().unused) * host.BLOCK_BYTES
        blocks = pool().unused
        release_graphs(model)
        assert pool() is None and not blocks
    finally:
        gc.enable()


@pytest.mark.parametrize("layers", [0, 1])
def test_too_little_host_memory(layers, card):
    model = leanest(LLAMA.build(**THREE))
    card.host = (layers * 2 + 1) * host.BLOCK_BYTES / host.PINNED_SHARE
    assert_same_step(model, full())
    assert sum(policy.offloads for policy in card.plan.policies) == layers
    assert codes_of(model, "offload") == {"host_memory"}


def test_a_host_that_refuses_to_pin(card, monkeypatch):
    model = leanest(LLAMA.build())
    step(model, full(8))

    def refuse(size):
        raise RuntimeError("CUDA error: out of memory")

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="offload=False"):
        patch.setattr(budget_of(model).pinned.stream, "pinned", refuse)
        model(**full(40))
    assert not gradients_of(model)
    assert_same_step(model, full(40))


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8192),
        ({"memory.max": "max"}, 8192),
        ({"memory.max": "5000", "memory.current": "3000", "memory.stat": "anon 7\ninactive_file 500"}, 2500),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "6000"}, 0),
    ],
)
def test_what_the_host_has_free(files, free, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in {"meminfo": "MemFree: 1 kB\nMemAvailable:    8 kB", **files}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host.free_on_host() == free // 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_offloading_gets_our_copies(reentrant, card):
    model, batch = LLAMA.build(**THREE), uneven()
    expected = Expected(model, batch)
    if "save_on_cpu" not in vars(transformers.modeling_utils):
        pytest.skip(f"Transformers {transformers.__version__} has no such option")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, offload=True)
    kernelgraft.apply_kernels(model)
    expected.assert_met_in(step(model, batch))
    assert [policy.offloads for policy in card.plan.policies] == [True, True, False] and not card.plan.tile
    assert budget_of(model).pinned.bytes


@pytest.mark.slow
def test_the_peak_falls_and_does_not_grow_with_the_layers(card):
    def peak(layers, offloads):
        model = with_lora(LLAMA.build(num_hidden_layers=layers, intermediate_size=512), r=1)
        model.gradient_checkpointing_enable()
        step(leanest(model, offload=offloads), full(40))
        with Peak() as counted:
            model(**full(40)).loss.backward()
        return counted.peak - sum(x.nbytes for x in gradients_of(model).values())

    shallow, deep = peak(3, True), peak(6, True)
    assert deep <= shallow < peak(3, False) / 2


def test_a_layer_that_calls_its_mixer_twice_runs_without_tiles(card, monkeypatch):
    def twice(self, hidden_states, **kwargs):
        for _ in range(2):
            hidden_states = hidden_states + self.self_attn(hidden_states, **kwargs)[0]
        return self.mlp(self.post_attention_layernorm(self.input_layernorm(hidden_states)))

    model = LLAMA.build(use_cache=False)
    monkeypatch.setattr("kernelgraft.step.packing.survey.check_known", lambda *_: None)
    monkeypatch.setattr(type(model.model.layers[0]), "forward", twice)
    assert_same_step(leanest(model), full())
    assert card.plan.policies[0].offloads and not card.plan.tile
    assert "cannot run in tiles" in report_on(model, "offload")


@pytest.mark.parametrize("cause", ["hook", "cache", "checkpointing", "switched_off", "hardware"])
def test_the_report_says_what_keeps_it_from_acting(cause, card, monkeypatch):
    model, batch = (
        leanest(LLAMA.build(), unpad=cause != "switched_off"),
        full() | {"use_cache": cause == "cache"},
    )
    if cause == "hook":
        decoder_of(model).layers[0].mlp.register_forward_hook(lambda *_: None)
    if cause == "hardware":
        monkeypatch.setattr("kernelgraft.step.memory.streams.has_own_memory", lambda _: False)
    expected = Expected(model, batch)
    with torch.autograd.graph.save_on_cpu() if cause == "checkpointing" else torch.enable_grad():
        found = step(model, batch)
    expected.assert_met_in(found)
    assert codes_of(model, "offload") == {cause}
    assert "offload fell back in 1 of 1 steps" in kernelgraft.report(model).summary


@pytest.mark.slow
@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT, DEEPSEEK_V4], ids=repr)
def test_verify_judges_the_kernels_under_the_plan(row, card):
    skip_if_it_keeps_its_padding(row)
    verdict = kernelgraft.verify(leanest(row.build(**row.shallow)), uneven())
    assert verdict, verdict
    assert card.planned[0].plan.tile


@pytest.mark.slow
def test_through_the_trainer_flag(card, tmp_path, capfd):
    model = LLAMA.build()
    make_trainer(model, arguments(tmp_path, True, kernelgraft_config='{"offload": true}')).train()
    assert history_of(model).most_offloaded and budget_of(model).pinned is None
    assert "It saved memory in 1 of 1 steps, with tiles in 1, up to" in kernelgraft.report(model).summary


@pytest.mark.parametrize("value", [1, None, "yes"])
def test_a_value_that_is_none_of_the_three(value):
    model = LLAMA.build()
    with pytest.raises(TypeError, match="offload must be True, False or 'auto'"):
        kernelgraft.apply_kernels(model, offload=value)
    assert not kernelgraft.report(model).swapped


def with_other_weights(model):
    weights = {name: 1.1 * x for name, x in model.named_parameters()}
    return torch.func.functional_call(model, weights, (), uneven()).loss


def with_another_scale(model):
    with rescale_adapter_scale(model, 0.5):
        return model(**uneven()).loss


def with_a_scale_that_changes_in_place(model):
    loss = model(**uneven()).loss
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(2.0)
    return loss


def with_dropout_from_now_on(model):
    loss = model(**uneven()).loss
    for module in model.modules():
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.5
    return loss


def with_another_epsilon_from_now_on(model):
    loss = model(**uneven()).loss
    decoder_of(model).layers[0].input_layernorm.variance_epsilon = 0.1
    return loss


def with_eager_attention_from_now_on(model):
    """SDPA takes no mask for full rows, and eager attention would then see later tokens."""
    loss = model(**batch_of("1" * 40, "1" * 40)).loss
    model.set_attn_implementation("eager")
    return loss


def with_a_layer_frozen_for_the_call(model):
    trained = [x for x in decoder_of(model).layers[-1].parameters() if x.requires_grad]
    torch.nn.ParameterList(trained).requires_grad_(False)
    loss = model(**uneven()).loss
    torch.nn.ParameterList(trained).requires_grad_()
    return loss


def with_a_hook_on_a_second_pass(model):
    loss = model(**uneven()).loss
    decoder_of(model).layers[0].self_attn.register_forward_hook(lambda _, __, y: (2 * y[0], *y[1:]))
    return loss + model(**uneven()).loss


@pytest.mark.parametrize(
    "forward",
    [
        with_other_weights, with_another_scale, with_a_scale_that_changes_in_place, with_dropout_from_now_on,
        with_another_epsilon_from_now_on, with_eager_attention_from_now_on, with_a_layer_frozen_for_the_call,
        with_a_hook_on_a_second_pass,
    ],
)  # fmt: skip
@pytest.mark.parametrize("row", [LLAMA, DEEPSEEK_V4], ids=repr)
def test_a_recomputation_finds_the_layer_as_its_first_run_did(row, forward, card):
    """The program has not asked for checkpointing, so it may change the model before the backward pass."""
    model = leanest(row.build(lora=forward is not with_other_weights))
    assert_same_work(model, lambda each: forward(each).backward())
    first = card.planned[0].plan
    assert first.tile and first.policies[0].recomputes


def test_the_padding_cannot_be_read_once_a_hook_would_change_it(card):
    model = leanest(LLAMA.build())
    hidden = model(**uneven(), output_hidden_states=True).hidden_states[-1]
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.raises(RuntimeError, match="changed since the call"):
        hidden.tolist()


def test_a_layer_cannot_be_recomputed_after_an_undo(card):
    model = LLAMA.build()
    patch = kernelgraft.apply_kernels(model, offload=True, cuda_graphs=False)
    loss = model(**uneven()).loss
    patch.undo()
    with pytest.raises(RuntimeError, match="before undoing or changing the patch"):
        loss.backward()
