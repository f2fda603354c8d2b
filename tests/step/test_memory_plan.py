"""A step that would not fit is made to, by the cheapest means. One that fits runs as it is."""

import copy
import gc
import itertools
import math
import random
import sys
from unittest import mock

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ON_GPU
from support.graphs import codes_of, replayed, report_on, state_of
from support.memory import TILES, Peak, budget_of, history_of
from support.models import DEEPSEEK_V4, LLAMA, NEMOTRON_H, QWEN3_NEXT, slow_unless, with_lora
from support.older import skip_if_it_keeps_its_padding
from support.steps import MODEL_ALLOWANCE, assert_bit_identical, step
from test_graphs import (
    AUTOCAST,
    QWEN3_MOE,
    ROUTERS_LOSS,
    assert_replay_is_the_unpatched_step,
    assert_same_as_without_graphs,
    oldest_first,
    rows_of,
    three_buckets,
    train_step,
    warmed_up,
    with_4_bit_weights,
)
from test_offload import FAMILIES, assert_same_step, full, gradients_of, uneven

import kernelgraft
from kernelgraft.kernels.runtime import triton_private
from kernelgraft.step.decoder import release_graphs
from kernelgraft.step.graphs import capture
from kernelgraft.step.graphs.layer import LayerGraphs
from kernelgraft.step.memory import budget, host, passes, plan
from kernelgraft.step.memory.plan import (
    KEEP,
    RECOMPUTE,
    FreeMemory,
    LayerBytes,
    Options,
    Policy,
    StepBytes,
    Tiled,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
in_pytorch = pytest.mark.usefixtures("ops_in_pytorch")
OFFLOAD = Policy(recomputes=True, offloads=True)
MIB = 2**20

# About Llama 8B, on 16,384 tokens.
LAYER = LayerBytes(
    128 * MIB, 1500 * MIB, 130 * MIB, 5 * MIB, 3500 * MIB, Tiled(1200 * MIB, 800 * MIB, 200_000)
)
STEP = StepBytes([LAYER] * 32, 16384, 160 * MIB, loss=900 * MIB)


def planned(gib, default=RECOMPUTE, step=STEP, room=None, **options):
    room = FreeMemory(gib * plan.GIB, gib * plan.GIB, **{"host": 2**40} | (room or {}))
    return plan.plan_memory(step, (default,) * 32, room, Options(**{"tiles": True} | options))


def summary_of(found):
    return *map(sum, zip(*found.policies, strict=True)), found.tile


@pytest.mark.parametrize(
    ("gib", "default", "expected"),
    [
        # Recomputed layers, offloaded ones, those that keep attention's output, and the tile.
        (60, KEEP, (0, 0, 0, 0)),
        (30, KEEP, (17, 0, 0, 0)),
        (9, RECOMPUTE, (32, 0, 0, 0)),
        (7, KEEP, (32, 0, 0, 4096)),
        (4, RECOMPUTE, (32, 16, 0, 4096)),
        (1.8, RECOMPUTE, (32, 29, 0, 2048)),
    ],
)
def test_the_savings_come_in_the_order_of_their_cost(gib, default, expected, monkeypatch):
    monkeypatch.setattr(plan, "FRAGMENT_SHARE", 0)
    # Where it can, a leaner plan leaves more room than it must.
    safer = planned(gib * plan.HEADROOM, default)
    assert summary_of(safer) == expected
    monkeypatch.setattr(plan, "HEADROOM", 1)
    found = planned(gib, default)
    assert found.fits and summary_of(found) == expected


@settings(max_examples=60, deadline=None)
@given(st.floats(0, 64), st.sampled_from([KEEP, RECOMPUTE]), st.integers(0, 9), *[st.booleans()] * 4)
def test_a_plan_keeps_its_limits(gib, default, host, replays, tiles, long_rows, spends):
    step = STEP._replace(has_long_rows=long_rows)
    room = {"host": host * plan.GIB, "budget": spends * 5 * plan.GIB}
    found = planned(gib, default, step, room, replays=replays, tiles=tiles)
    assert found.fits == (found.peak <= gib * plan.GIB)
    assert plan.on_host(step, found.policies) <= room["host"] and (tiles or not found.tile)
    assert found.fits == planned(gib, default, step, room, leanest=True, tiles=tiles).fits or found.fits
    stored = [sum(map(LayerBytes.stored, step.layers, each)) for each in (found.policies, [default] * 32)]
    assert stored[0] - stored[1] <= room["budget"] + plan.on_host(step, found.policies)


def test_a_budget_goes_to_attention_first_where_rows_are_long():
    room, long = {"budget": 6 * plan.GIB}, STEP._replace(has_long_rows=True)
    assert summary_of(planned(80, room=room)) == (28, 0, 0, 0)
    assert summary_of(planned(80, step=long, room=room)) == (31, 0, 31, 0)


def deep(checkpointing=False, row=LLAMA, **switches):
    model = row.build(lora=True, **{"num_hidden_layers": 6} if row is LLAMA else {})
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    kernelgraft.apply_kernels(model, **{"cuda_graphs": False} | switches)
    return model


@in_pytorch
@pytest.mark.parametrize("checkpointing", [slow_unless(False, False), True])
def test_a_batch_that_fits_runs_as_it_is_and_costs_few_frames(checkpointing, card, monkeypatch):
    model, frames = deep(checkpointing), []
    step(model, full())
    monkeypatch.setattr(passes.MemoryPass, "__init__", None)
    sys.setprofile(
        lambda frame, event, _: frames.append(frame.f_code.co_filename) if event == "call" else None
    )
    try:
        model(**full(21))
    finally:
        sys.setprofile(None)
    assert 0 < sum("step/memory" in name for name in frames) < 90
    assert card.planned[-1].is_default and not report_on(model, "offload")


@in_pytorch
def test_a_batch_that_only_just_fits_is_measured_and_runs_as_it_is(card):
    model = deep()
    expected = step(model, full())
    card.leave_room_for([KEEP] * 6)
    card.leave(1.4 * card.memory.capacity)
    step(model, full())
    card.leave_room_for([KEEP] * 6)
    assert_bit_identical(step(model, full()), expected)
    assert card.planned[-1].is_default and budget_of(model).layers.last(None).corrections


@in_pytorch
@pytest.mark.parametrize("batch", [uneven, slow_unless(False, full)])
@pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in FAMILIES], ids=repr)
def test_a_batch_that_would_not_fit_is_made_to_though_checkpointing_is_off(row, batch, card):
    skip_if_it_keeps_its_padding(row)
    model, options = deep(row=row), set()
    step(model, batch())
    count = len(card.plan.policies)
    card.leave_room_for([KEEP] * count)
    # Near enough to the limit to be measured. The ops' references keep about twice the kernels' estimate.
    card.leave(1.4 * card.memory.capacity)
    step(model, batch())
    assert budget_of(model).layers.last(None).corrections
    for policies, tile in (
        ([RECOMPUTE] + [KEEP] * (count - 1), 0),
        ([RECOMPUTE] * count, TILES[0]),
        ([OFFLOAD] * (count - 1) + [RECOMPUTE], TILES[2]),
    ):
        card.leave_room_for(policies, tile)
        assert_same_step(model, batch())
        assert card.plan.fits and not card.planned[-1].is_default
        options.add(summary_of(card.plan))
    assert len(options) == 3 or row is not LLAMA
    assert not any(vars(module).get("gradient_checkpointing") for module in model.modules())
    assert "more layers recomputed" in report_on(model, "offload")


@pytest.mark.parametrize(
    "policies",
    [slow_unless(False, [KEEP] * 4), slow_unless(False, [RECOMPUTE] * 4), [OFFLOAD] * 3 + [RECOMPUTE]],
    ids=["kept", "recomputed", "lean"],
)
def test_the_estimate_is_near_the_kernels_peak(policies, card, with_fast_dots, monkeypatch):
    monkeypatch.setattr(plan, "TILES", (64,))
    monkeypatch.setattr(plan, "LEANEST_TILE", 64)
    monkeypatch.setattr("kernelgraft.kernels.runtime.recompute.MIN_BYTES", 0)
    if not ON_GPU:
        # The interpreter holds on to its arguments, and no value matters here.
        monkeypatch.setattr(triton_private, "start", lambda *_: True)
    sizes = {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64, "num_key_value_heads": 1}
    model = with_lora(LLAMA.build(dtype=torch.bfloat16, num_hidden_layers=4, **sizes), r=1)
    if policies[0].recomputes:
        model.gradient_checkpointing_enable()
    kernelgraft.apply_kernels(model, offload=policies[0].offloads, cuda_graphs=False)
    batch = rows_of(*[40] * 6, 16) | {"use_cache": False}
    step(model, batch, autocast=torch.bfloat16)
    with Peak() as counted:
        step(model, batch, autocast=torch.bfloat16)
    assert list(card.plan.policies) == policies
    assert counted.peak == pytest.approx(card.plan.peak / plan.MARGIN, rel=0.1)


@in_pytorch
def test_a_tight_step_gives_each_stored_input_a_block_of_its_own(card, monkeypatch):
    """Cut from the blocks of an MLP, the inputs of Llama 8B wasted 30% of the free memory."""
    monkeypatch.setattr(capture, "reserve", reserve := mock.Mock())
    model = LLAMA.build(num_hidden_layers=4)
    model.gradient_checkpointing_enable()
    # A replay would fill the batch up to its bucket.
    kernelgraft.apply_kernels(model, cuda_graphs=False)
    step(model, rows_of(40))
    assert not reserve.called
    monkeypatch.setattr(budget, "AMPLE_FACTOR", math.inf)
    step(model, rows_of(40))
    card.leave_room_for((RECOMPUTE,) * 4)
    for length in (39, 39):
        step(model, rows_of(length))
    assert card.planned[-1].is_default
    reserve.assert_called_once_with([39 * 48 * 4] * 4, mock.ANY)


def test_nothing_is_reserved_for_a_step_that_someone_else_offloads(card, monkeypatch):
    monkeypatch.setattr(capture, "reserve", reserve := mock.Mock())
    model = LLAMA.build()
    model.gradient_checkpointing_enable()
    kernelgraft.apply_kernels(model)
    card.leave(1)
    with torch.autograd.graph.save_on_cpu():
        step(model, rows_of(40))
    assert not card.plan.fits and not reserve.called


def test_a_job_that_runs_in_tiles_replays_larger_batches(with_graphs, card, monkeypatch):
    monkeypatch.setattr("kernelgraft.step.graphs.state.threshold", lambda _: 48)
    monkeypatch.setattr("kernelgraft.step.graphs.state.in_dtype", lambda tokens, _: tokens)
    for offload in (False, True):
        model = LLAMA.build()
        kernelgraft.apply_kernels(model, offload=offload)
        for _ in range(2):
            step(model, rows_of(40, 20), autocast=with_graphs)
        assert replayed(model) == offload


def test_offload_false_never_uses_the_host(card):
    model = deep(offload=False)
    step(model, full())
    card.leave_room_for([RECOMPUTE] * 6, TILES[2])
    assert_same_step(model, full())
    assert card.plan.tile and budget_of(model).pinned is None
    card.leave(card.memory.capacity / 2)
    with pytest.raises(torch.OutOfMemoryError, match="since offload is off"):
        model(**full())


@in_pytorch
def test_when_nothing_fits_the_error_says_why_and_nothing_has_changed(card):
    model = deep(True)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.step()
        model(**full()).loss.backward()
    before = copy.deepcopy((model.state_dict(), gradients_of(model), optimizer.state_dict()["state"]))
    roomy, card.memory = card.memory, capture.Memory(allocated=2**30, peak=2**30, capacity=2**30)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"40 tokens needs about .* 0.00 GiB is free.* shorter"
    ) as error:
        model(**full())
    assert should_reduce_batch_size(error.value)
    assert_bit_identical((model.state_dict(), gradients_of(model), optimizer.state_dict()["state"]), before)
    card.memory = roomy
    assert_same_step(model, full())


def test_a_step_at_the_limit_is_tried_with_one_warning(card):
    model = deep(True)
    step(model, full())
    card.leave_room_for([OFFLOAD] * (len(card.plan.policies) - 1) + [RECOMPUTE], TILES[-1])
    step(model, full())
    card.leave(card.planned[-1].needed())
    with pytest.warns(
        UserWarning, match=r"may run out of memory.* 40 tokens needs up to .* shorter"
    ) as warned:
        step(model, full())
        assert_same_step(model, full())
    assert len([x for x in warned if "memory" in str(x.message)]) == 1 and not card.plan.fits


def running_out(monkeypatch, unless):
    """Make the MLP fail as a full GPU would, on inputs for which `unless` is false."""
    from kernelgraft.swaps.mlp import MLP

    call = MLP.__call__

    def fail(self, module, x):
        if not unless(x):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate it all")
        return call(self, module, x)

    monkeypatch.setattr(MLP, "__call__", fail)


@in_pytorch
@pytest.mark.parametrize("checkpointing", [slow_unless(False, False), True])
def test_a_forward_pass_that_runs_out_of_memory_starts_again_leaner(checkpointing, card, monkeypatch):
    model = deep(checkpointing)
    step(model, full())
    card.leave(100 * card.plan.peak)
    running_out(monkeypatch, unless=lambda x: x.shape[:2].numel() <= TILES[0])
    assert_same_step(model, full())
    assert card.plan.tile
    assert_same_step(model, full(5))
    assert card.planned[-1].is_default


@in_pytorch
@pytest.mark.parametrize("hooked", [False, True])
def test_one_that_always_does_ends_in_an_error(hooked, card, monkeypatch):
    model = deep()
    if hooked:
        model.get_base_model().model.layers[0].register_forward_hook(lambda *_: None)
    running_out(monkeypatch, unless=lambda _: False)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate" if hooked else "leanest plan"):
        model(**full())
    assert not gradients_of(model)


@in_pytorch
@pytest.mark.slow
def test_a_hooked_model_that_would_not_fit_runs_as_it_is_and_says_so(card):
    model = deep()
    model.get_base_model().model.layers[0].register_forward_hook(lambda *_: None)
    card.leave(1)
    assert_same_step(model, full())
    assert codes_of(model, "offload") == {"hook"}


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


@in_pytorch
def test_unknown_code_is_not_measured_and_beside_other_ranks_is_left_alone(card, monkeypatch):
    model, counting = deep(), Counting()
    layer = model.get_base_model().model.layers[0]
    layer.input_layernorm = torch.nn.Sequential(layer.input_layernorm, counting)
    step(model, full())
    card.leave_room_for([KEEP] * 6)
    step(model, full())
    assert counting.calls == 2
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    card.leave(card.memory.capacity / 2)
    step(model, full())
    assert counting.calls == 3 and codes_of(model, "offload") == {"module"}


@in_pytorch
@pytest.mark.slow
def test_no_tiles_where_the_order_of_the_gradients_matters(card, monkeypatch):
    monkeypatch.setattr(budget.deepspeed, "reduces_in_order_of_arrival", lambda _: True)
    model = deep(offload=True)
    assert_same_step(model, full())
    assert summary_of(card.plan) == (6, 5, 0, 0) and codes_of(model, "offload") == {"gradient_order"}


def test_without_a_gpu_the_report_says_that_auto_cannot_act():
    assert codes_of(deep(True, activation_budget="auto").cpu(), "activation_budget") == {"hardware"}


@in_pytorch
def test_auto_spends_what_is_free_from_the_second_step(card):
    model = deep(True, activation_budget="auto")
    step(model, full())
    assert card.planned[-1].is_default
    assert_same_step(model, full())
    assert card.plan.policies == (KEEP,) * 6
    card.leave_room_for([RECOMPUTE] * 3 + [KEEP] * 3)
    assert_same_step(model, full())
    kept = card.plan.policies.count(KEEP)
    assert 0 < kept < 3 and card.plan.policies[-1] == KEEP
    # A peak that no plan foresaw, as of whole logits, is left room for.
    card.memory = card.memory._replace(peak=2**40)
    step(model, full())
    assert card.planned[-1].is_default
    assert "as the free memory allows" in report_on(model, "activation_budget")


@in_pytorch
@pytest.mark.slow
def test_a_budget_keeps_attentions_output_on_long_rows(card):
    model = deep(True, activation_budget=1)
    step(model, full(50))
    kernelgraft.apply_kernels(
        model, activation_budget=6 * card.planned[-1].step.layers[0].attention / plan.GIB, cuda_graphs=False
    )
    assert_same_step(model, full(50))
    assert card.plan.policies == (Policy(recomputes=True, keeps_attention=True),) * 6


@in_pytorch
@pytest.mark.parametrize(("checkpointing", "room"), [(True, 100), (True, 1.6), (False, 100)])
@pytest.mark.slow
def test_the_summary_suggests_auto_where_it_would_pay(checkpointing, room, card):
    model = deep(checkpointing)
    step(model, full())
    card.leave(room * card.plan.peak if room > 2 else card.plan.peak)
    for _ in range(4):
        step(model, full())
    assert ('activation_budget="auto"' in kernelgraft.report(model).summary) == (checkpointing and room > 2)


# With CUDA graphs


@pytest.mark.parametrize(
    "row", [slow_unless(row is LLAMA, row) for row in (LLAMA, QWEN3_MOE, DEEPSEEK_V4)]
    + [pytest.param(row, marks=pytest.mark.gpu) for row in (QWEN3_NEXT, NEMOTRON_H)], ids=repr
)  # fmt: skip
def test_the_leanest_plan_is_replayed(row, with_graphs, card):
    model = warmed_up(row, switches={"offload": True}, **ROUTERS_LOSS if row is QWEN3_MOE else {})
    for lengths in ((5, 9, 11), (20, 7, 13)):
        train_step(model, rows_of(*lengths))
    assert_replay_is_the_unpatched_step(model, rows_of(20, 7, 13), AUTOCAST)
    assert replayed(model) >= 2 and card.plan.tile and card.plan.policies[0].offloads
    assert all(
        layer.found.tiles for layers in state_of(model).recordings.by_shape.values() for layer in layers
    )


@pytest.mark.parametrize(("work", "replays"), [slow_unless(False, three_buckets, 5), (oldest_first, 2)])
def test_replay_with_tiles_and_offloading_matches_the_same_plan_without(
    work, replays, with_graphs, card, monkeypatch
):
    monkeypatch.setattr(plan, "TILES", (48,))
    monkeypatch.setattr(plan, "LEANEST_TILE", 48)
    model = warmed_up(LLAMA, dropout=0.0, switches={"offload": True}, num_hidden_layers=3)
    assert_same_as_without_graphs(model, work, replays)
    assert card.plan.tile


def test_with_dropout_a_replay_offloads_and_runs_no_tiles(with_graphs, card):
    model = with_4_bit_weights(True, offload=True)
    train_step(model)
    assert replayed(model) == 1 and card.plan.policies[0].offloads and not card.plan.tile


def measured(card, monkeypatch):
    """A model after one replay, whose layers are measured for that batch."""
    monkeypatch.setattr(budget, "AMPLE_FACTOR", math.inf)
    model = warmed_up(LLAMA, "non-reentrant", 0.0, num_hidden_layers=8)
    train_step(model)
    assert replayed(model) == 1
    return model


def leave_beside_the_job(free, model, card):
    """With a peak so high that the graphs' own rule would refuse."""
    card.leave(state_of(model).memory.standing - card.planned[-1].step.gradients + free)
    card.memory = card.memory._replace(peak=card.memory.capacity)
    budget_of(model).foreseen = card.memory.capacity


@pytest.mark.parametrize("outgrows", [False, slow_unless(False, True)])
def test_a_tight_card_still_replays_unless_the_pool_outgrows_its_estimate(
    outgrows, with_graphs, card, monkeypatch
):
    model = measured(card, monkeypatch)
    # The real pool of so small a model is mostly the allocator's rounding.
    free = card.plan.peak + 2 * state_of(model).recordings.pool.bytes
    release_graphs(model)
    leave_beside_the_job(free, model, card)
    capturing = capture.Pool.capturing

    def growing(self, scratch):
        self.bytes += outgrows * free // 8
        return capturing(self, scratch)

    monkeypatch.setattr(capture.Pool, "capturing", growing)
    assert_replay_is_the_unpatched_step(model, rows_of(20, 7, 13), AUTOCAST)
    assert replayed(model) == 2 - outgrows and (state_of(model).recordings is None) == outgrows
    assert codes_of(model, "cuda_graphs") == ({"memory"} if outgrows else set())


@pytest.mark.parametrize("method", ["__init__", "capture_backward"])
def test_a_pass_that_is_abandoned_gives_its_pinned_memory_back(method, with_graphs, card, monkeypatch):
    model = warmed_up(LLAMA, dropout=0.0, switches={"offload": True}, num_hidden_layers=4)
    real, calls = getattr(LayerGraphs, method), itertools.count()

    def fail_at_the_fourth(*args):
        if next(calls) == 3:
            raise RuntimeError("the test refuses this capture")
        real(*args)

    monkeypatch.setattr(LayerGraphs, method, fail_at_the_fourth)
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="stops using cuda_graphs"):
            train_step(model)
        pool = budget_of(model).pinned
        assert len(pool.unused) * host.BLOCK_BYTES == pool.bytes <= history_of(model).most_offloaded
    finally:
        gc.enable()


@pytest.mark.slow
def test_captured_graphs_stay_while_offloading_makes_room(with_graphs, card, monkeypatch):
    model = measured(card, monkeypatch)
    recordings = state_of(model).recordings
    outside = plan.estimate(card.planned[-1].step, [OFFLOAD] * 2 + [RECOMPUTE] * 6, replays=True)[0]
    leave_beside_the_job(recordings.pool.bytes + plan.MARGIN * outside, model, card)
    assert_replay_is_the_unpatched_step(model, rows_of(20, 7, 13), AUTOCAST)
    assert state_of(model).recordings is recordings and replayed(model) == 2
    assert summary_of(card.plan) == (8, 7, 0, 0)


@pytest.mark.gpu
def test_random_lengths_under_a_cap_never_run_out_of_memory():
    """With real streams, tiles and graphs, and the real allocator. The longest row would need 6 GiB."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "head_dim": 64}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "initializer_range": 0.02}
    model, rng = with_lora(LLAMA.build(dtype=torch.bfloat16, **sizes)), random.Random(0)
    longest = rows_of(16384)
    wide = copy.deepcopy(model).float()
    wide.gradient_checkpointing_enable()
    truth, plain = step(wide, longest), step(model, longest, autocast=torch.bfloat16)
    del wide
    kernelgraft.apply_kernels(model)
    gc.collect()
    torch.cuda.empty_cache()
    cap = max(torch.cuda.memory_allocated() + 800 * MIB, torch.cuda.memory_reserved() + 600 * MIB)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        found = step(model, longest, autocast=torch.bfloat16)
        for seed in range(30):
            lengths = [rng.randint(16, 16384)] if seed % 2 else [rng.randint(16, 512) for _ in range(4)]
            step(model, rows_of(*lengths, seed=seed), autocast=torch.bfloat16)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        print(kernelgraft.report(model).summary)
    # At most the longest row's input, attention output and log-sum-exps, of each layer but the last.
    assert history_of(model).tiled and 0 < budget_of(model).pinned.bytes <= 11 * (32 + 32 + 16) * MIB
    for name in truth.keys() - {"loss"}:
        assert (found[name] - truth[name]).norm() <= MODEL_ALLOWANCE * (plain[name] - truth[name]).norm(), (
            name
        )
