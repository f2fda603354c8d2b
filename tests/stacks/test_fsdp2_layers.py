"""Between the hooks of a layer that FSDP2 shards, a rank may replay, tile or offload on its own."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import DEVICE
from support.graphs import codes_of, replayed, report_on, with_graphs  # noqa: F401
from support.memory import card, history_of  # noqa: F401
from support.models import DEEPSEEK_V4, LLAMA, NEMOTRON_H, QWEN3_NEXT, slow_unless, with_lora
from support.sharding import two_ranks  # noqa: F401
from support.steps import batch_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import kernelgraft
from kernelgraft.graft.fallbacks import Code, quiet
from kernelgraft.step.graphs.layer import LayerGraphs
from kernelgraft.step.memory import tiles
from kernelgraft.step.memory.plan import RECOMPUTE
from kernelgraft.step.modules import decoder_in, layers_of
from kernelgraft.step.state import state_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed"),
]
FAMILIES = [slow_unless(row is LLAMA, row) for row in (LLAMA, NEMOTRON_H, QWEN3_NEXT, DEEPSEEK_V4)]
STEPS = 6


def sharded(model, dtype, units=lambda layers: layers, **options):
    options |= {
        "mesh": dist.device_mesh.init_device_mesh(DEVICE, (2,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype and torch.float32),
    }
    for unit in (*units(layers_of(decoder_in(model))), model):
        fully_shard(unit, **options)
    return model


def loss_of(model, batch):
    return model(**batch).loss


def train(model, objective):
    """The last step's gradients. The weights change at each step, so stale ones would show."""
    batch = batch_of("1" * 22, "1" * 5 + "0" * 17, "1" * 11 + "0" * 11) | {"use_cache": False}
    trained = [p for p in model.parameters() if p.requires_grad]
    for _ in range(STEPS):
        model.zero_grad()
        with torch.no_grad():
            for parameter in trained:
                parameter.mul_(1.05)
        objective(model, batch).backward()
    return torch.cat([p.grad.to_local().flatten() for p in trained if p.grad is not None])


@pytest.fixture
def compare(with_graphs, two_ranks):  # noqa: F811
    """Asserts the unpatched model's collectives and gradients, and returns the patched model."""

    def run(model, objective=loss_of, switches=None, **options):
        found = []
        for dtype, patches in ((None, False), (with_graphs, False), (with_graphs, True)):
            each = copy.deepcopy(model)
            if patches:
                kernelgraft.apply_kernels(each, **switches or {})
            two_ranks.clear()
            found.append((train(sharded(each, dtype, **options), objective), list(two_ranks)))
        (truth, _), (plain, collectives), (ours, our_collectives) = found
        assert our_collectives == collectives
        # On a CPU the first two are the same run, in float32.
        assert (ours - truth).norm() <= max(2 * (plain - truth).norm(), 1e-4 * truth.norm())
        return each

    return run


def built(row=LLAMA, lora=False, checkpointing=False):
    model = row.build(num_hidden_layers=3) if row is LLAMA else row.build()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return with_lora(model, target_modules=r".*\.\w_(a_)?proj") if lora else model


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("row", FAMILIES, ids=repr)
def test_layers_are_replayed(row, lora, checkpointing, compare):
    model = compare(built(row, lora, checkpointing))
    # The first step warms up, and the second captures.
    assert replayed(model) == STEPS - 2, report_on(model, "cuda_graphs")


def test_weights_that_stay_gathered_until_the_backward_pass(compare):
    assert replayed(compare(built(), reshard_after_forward=False)) == STEPS - 2


def test_frozen_first_layers(compare):
    model = built().requires_grad_(False)
    model.model.layers[1].requires_grad_()
    assert replayed(compare(model)) == STEPS - 2


def test_float32_shards_count_in_the_dtype_that_they_are_gathered_in(with_graphs, two_ranks, card):  # noqa: F811
    """Accelerate makes the embedding a unit too, and leaves autocast off."""
    model = built()
    kernelgraft.apply_kernels(model, cuda_graphs=False)
    train(sharded(model, torch.bfloat16, lambda layers: [model.model.embed_tokens, *layers]), loss_of)
    work, step = card.planned[-1].work, card.planned[-1].step
    assert work.itemsize == 2 and step.layers[0].input == 2 * work.tokens * model.config.hidden_size


def test_two_forward_passes_before_one_backward(compare):
    def of_two(model, batch):
        return loss_of(model, batch) + loss_of(model, batch | {"input_ids": batch["input_ids"].flip(0)})

    assert replayed(compare(built(), of_two)) >= STEPS


def test_a_loss_on_an_early_hidden_state_and_a_pass_without_gradients(compare):
    def of_first_layer(model, batch):
        with torch.no_grad():
            weight = loss_of(model, batch)
        return weight * model(**batch, output_hidden_states=True).hidden_states[1][0].float().square().mean()

    model = compare(built(), of_first_layer)
    histories = state_of(decoder_in(model)).histories
    assert [bool(each.replayed) for each in histories.values()] == [True, True], histories


@pytest.mark.parametrize("method", ["__init__", "capture_backward"])
def test_a_failed_capture_does_not_start_the_pass_again(method, compare, monkeypatch):
    real, calls = getattr(LayerGraphs, method), iter(range(100))

    def fail_at_the_third(*args):
        if next(calls) == 2:
            raise RuntimeError("the test refuses this capture")
        real(*args)

    monkeypatch.setattr(LayerGraphs, method, fail_at_the_third)
    with pytest.warns(UserWarning, match="stops using cuda_graphs"):
        model = compare(built())
    assert not replayed(model) and Code.CAPTURE_FAILED in codes_of(model, "cuda_graphs")


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("row", FAMILIES, ids=repr)
def test_the_leanest_plan(row, graphs, compare, card):  # noqa: F811
    model = compare(built(row), switches={"offload": True, "cuda_graphs": graphs})
    assert card.plan.tile and card.plan.policies[0].offloads and not codes_of(model, "offload")
    assert replayed(model) == (STEPS - 2) * graphs


def test_a_budget_measures_a_layer_without_starting_the_pass_again(compare, card):  # noqa: F811
    compare(built(checkpointing=True), switches={"activation_budget": 1, "cuda_graphs": False})
    assert RECOMPUTE not in card.plan.policies


def test_a_layer_that_cannot_run_in_tiles_goes_on_without(compare, card, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiles, "_mixer_output", mock.Mock(side_effect=quiet(Code.MODULE, "no tiles")))
    model = compare(built(), switches={"offload": True, "cuda_graphs": False})
    assert not card.plan.tile and codes_of(model, "offload") == {Code.MODULE}


def test_running_out_of_memory_does_not_start_the_pass_again(with_graphs, two_ranks, card, monkeypatch):  # noqa: F811
    model = built()
    kernelgraft.apply_kernels(model, offload=True)
    monkeypatch.setattr(tiles, "_mixer_output", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    with pytest.raises(torch.OutOfMemoryError, match=r"^full$"):
        train(sharded(model, with_graphs), loss_of)
    assert len(two_ranks) == 2


@pytest.mark.parametrize(
    ("checkpointing", "units", "code"),
    [
        ("reentrant", lambda layers: layers, Code.CHECKPOINTING),
        (False, lambda layers: [layers[0].mlp, *layers], Code.SHARDED),
        (False, lambda layers: [layers[:2], layers[2]], Code.SHARDED),
    ],
    ids=["reentrant", "a unit in a layer", "two layers in a unit"],
)
def test_other_units_fall_back(checkpointing, units, code, compare, card):  # noqa: F811
    model = compare(built(checkpointing=checkpointing), switches={"offload": True}, units=units)
    assert not replayed(model) and not history_of(model).fitted
    assert codes_of(model, "cuda_graphs") == codes_of(model, "offload") == {code}
