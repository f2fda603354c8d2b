"""Replayed layers give what the same model gives without graphs. Without a GPU, the graphs are imitated."""

import contextlib
import copy
import dataclasses
import gc
import os
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import peft
import pytest
import torch
import transformers
from peft import prepare_model_for_kbit_training
from support import DEVICE, ON_GPU, launches
from support.fp8 import fp8_anywhere  # noqa: F401
from support.graphs import ROOMY, codes_of, decoder_of, dropped, replayed, report_on, state_of
from support.models import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    GEMMA3,
    GEMMA4,
    GLM5_NEXT,
    GPT_OSS,
    KDA_MODELS,
    LLAMA,
    MAMBA_MODELS,
    NEMOTRON,
    NEMOTRON_H,
    PAD,
    PHI3,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_VL,
    QWEN4_EXP,
    slow_unless,
    with_lora,
)
from support.older import picks_query_by_query, skip_if_it_keeps_its_padding
from support.quantised import in_4_bits
from support.steps import Expected, step, unpatched_copy
from support.training import arguments, logged_losses, make_trainer
from torch.overrides import TorchFunctionMode

import kernelgraft
from kernelgraft.graft.probe import agree
from kernelgraft.graft.recognition import parts_of
from kernelgraft.graft.records import record_of
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.step.call import Call
from kernelgraft.step.graphs import capture, threshold
from kernelgraft.step.graphs import layer as layer_graphs
from kernelgraft.step.graphs import replay as recordings
from kernelgraft.step.graphs import state as graphs
from kernelgraft.step.memory import streams
from kernelgraft.step.packing.tokens import Tokens
from kernelgraft.step.plan import Switches, plan_step
from kernelgraft.step.state import state_of as step_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
AUTOCAST = torch.bfloat16 if ON_GPU else None
# A coefficient so large that the routers' gradients are mostly this loss's.
ROUTERS_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 10.0, "mlp_only_layers": []}


@pytest.fixture(autouse=True)
def _graphs(with_graphs):
    """Every test here has them."""


def rows_of(*lengths, seed=0):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, 100, mask.shape, generator=torch.Generator().manual_seed(seed))
    batch = {
        "input_ids": tokens.masked_fill(~mask, PAD),
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }
    return {name: value.to(DEVICE) for name, value in batch.items()}


def loss_of(model, batch):
    with torch.autocast(DEVICE, AUTOCAST, enabled=AUTOCAST is not None):
        return model(**batch).loss


def train_step(model, batch=None):
    loss = loss_of(model, batch or rows_of(20, 7, 13))
    loss.backward()
    return loss.detach()


def taken_gradients(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def warmed_up(row=LLAMA, checkpointing=None, dropout=None, switches=None, **changes):
    """After its first step, which is never replayed."""
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if dropout is not None:
        # Some releases of PEFT take down_proj for the experts' weights, which allow no dropout.
        targets = ["q_proj", "v_proj", "o_proj", *["down_proj"] * (row is not QWEN3_MOE)]
        model = with_lora(model, lora_dropout=dropout, target_modules=targets)
    kernelgraft.apply_kernels(model, strict=True, **switches or {})
    train_step(model)
    model.zero_grad()
    assert not replayed(model)
    return model


def never_replay(model):
    state_of(model).pays = lambda *_: False


def never_replaying(model):
    """A copy that flattens its batches to the same buckets, so that it rounds and drops out alike."""
    twin = copy.deepcopy(model)
    # From this a norm learns that it may round its output at once, as the original's does.
    for parent in twin.modules():
        for child in parent.children():
            record_of(child).parent = weakref.ref(parent)
    train_step(twin)
    twin.zero_grad()
    never_replay(twin)
    return twin


def assert_alike(ours, theirs):
    """The same kernels ran on the same values, so only the order of float32 sums may differ."""
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert (ours[name] - value).norm() <= 4 * torch.finfo(torch.float32).eps * value.norm(), name


def assert_same_as_without_graphs(model, work, replays):
    results = []
    for each in (never_replaying(model), model):
        torch.manual_seed(5)
        losses = work(each)
        drawn = torch.rand(4, device=DEVICE)
        results.append({"losses": torch.stack(losses).detach(), "drawn": drawn, **taken_gradients(each)})
    assert_alike(results[1], results[0])
    assert replayed(model) == replays, report_on(model, "cuda_graphs")


def one_step(model):
    return [train_step(model)]


def three_buckets(model):
    """They accumulate, and the last two replay graphs that other tokens captured."""
    lengths = [(20, 7, 13), (40, 30, 22), (60, 50, 41), (9, 30, 3), (33, 33, 32)]
    return [train_step(model, rows_of(*rows, seed=seed)) for seed, rows in enumerate(lengths)]


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("dropout", [None, 0.0, 0.3], ids=["full", "LoRA", "LoRA with dropout"])
def test_accumulation_over_several_buckets(checkpointing, dropout):
    model = warmed_up(LLAMA, checkpointing, dropout, attention_dropout=(dropout or 0.0) * ON_GPU)
    assert_same_as_without_graphs(model, three_buckets, replays=5)
    assert len(state_of(model).recordings.by_shape) == 3


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_frozen_layers_before_and_after_the_trained_one(lora, checkpointing):
    def work(model):
        """The second pass overwrites what the first left in the pool."""
        loss = loss_of(model, rows_of(20, 7, 13)) + loss_of(model, rows_of(20, 9, 11, seed=1))
        loss.backward()
        return [loss, *three_buckets(model)]

    model = LLAMA.build(num_hidden_layers=4).requires_grad_(False)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    if lora:
        model = with_lora(model, target_modules=["q_proj", "down_proj"], layers_to_transform=[2])
    else:
        model.model.layers[2].requires_grad_()
    kernelgraft.apply_kernels(model, strict=True)
    train_step(model)
    model.zero_grad()
    assert_same_as_without_graphs(model, work, replays=7)


@pytest.mark.gpu
def test_a_capture_leaves_the_draws_of_a_running_replay_alone():
    pool = capture.Pool(torch.device(DEVICE, 0))
    with pool.capturing(1) as graph:
        torch.cuda._sleep(10**9)
        drawn = torch.rand(64, device=DEVICE)
    torch.rand(64, device=DEVICE)
    with torch.random.fork_rng([0]):
        expected = torch.rand(64, device=DEVICE)
    graph.replay()
    with pool.capturing(1):
        torch.rand(64, device=DEVICE)
    assert torch.equal(drawn, expected)


def with_4_bit_weights(checkpointing, **switches):
    model = in_4_bits(LLAMA, LLAMA.build(hidden_size=64, intermediate_size=128), AUTOCAST or torch.float32)
    model = prepare_model_for_kbit_training(model, checkpointing, {"use_reentrant": False})
    # o_proj has no adapter, and so is bitsandbytes' to compute.
    model = with_lora(model, lora_dropout=0.1, target_modules=["q_proj", "v_proj", "down_proj"]).train()
    kernelgraft.apply_kernels(model, strict=True, **switches)
    train_step(model)
    model.zero_grad()
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
def test_4_bit_weights(checkpointing):
    assert_same_as_without_graphs(with_4_bit_weights(checkpointing), three_buckets, replays=5)


@pytest.mark.parametrize("whole_state", [False, True])
def test_new_scales_of_a_4_bit_weight_are_followed(whole_state):
    def work(model):
        losses, weight = one_step(model), decoder_of(model).layers[0].mlp.up_proj.weight
        if whole_state:
            weight.quant_state = copy.deepcopy(weight.quant_state)
        weight.quant_state.state2.absmax = weight.quant_state.state2.absmax * 8
        return losses + one_step(model)

    assert_same_as_without_graphs(with_4_bit_weights(True), work, replays=2)


@pytest.mark.usefixtures("fp8_anywhere")
@pytest.mark.parametrize("form", ["full", "full, checkpointing", "QLoRA"])
def test_fp8(form):
    if form == "QLoRA":
        model = with_4_bit_weights(True, fp8=True)
    else:
        checkpointing = "non-reentrant" if "checkpointing" in form else None
        model = warmed_up(LLAMA, checkpointing, switches={"fp8": True}, intermediate_size=96)
    with launches() as launched:
        assert_same_as_without_graphs(model, three_buckets, replays=5)
    assert launched["fp8_matmul"]


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
@pytest.mark.parametrize(
    "row", [NEMOTRON, GEMMA3, PHI3, QWEN3_VL, pytest.param(QWEN3_NEXT, marks=pytest.mark.gpu)], ids=repr
)
def test_other_families(row, checkpointing):
    assert_same_as_without_graphs(warmed_up(row, checkpointing), three_buckets, replays=5)


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
def test_attention_on_padded_rows_replays_uneven_rows(checkpointing):
    def work(model):
        """The tokens move between the rows, so a replay must read their places anew."""
        lengths = (40, 11, 5), (5, 33, 9), (21, 20, 19), (130, 3, 64), (2, 131, 65)
        return [train_step(model, rows_of(*rows, seed=seed)) for seed, rows in enumerate(lengths)]

    model = warmed_up(DEEPSEEK_V4, checkpointing)
    assert_same_as_without_graphs(model, work, replays=5)
    assert len(state_of(model).recordings.by_shape) == 2


@pytest.mark.parametrize(("longest", "width"), [(20, 128), (150, 256)])
@pytest.mark.parametrize("row", [GLM5_NEXT, QWEN4_EXP], ids=repr)
def test_padded_rows_are_not_widened_to_where_cudnn_gives_nan(row, longest, width):
    """It does at 64 and 192, for these models' padded queries, which see no key."""
    model, batch = warmed_up(row), rows_of(longest, 7, 13)
    found = step(model, batch, autocast=AUTOCAST)
    if picks_query_by_query(model) or "library_version" in codes_of(model, "cuda_graphs"):
        pytest.skip("with this Transformers its indexer waits for the GPU, so nothing is replayed")
    assert [shape.sizes for shape in state_of(model).recordings.by_shape] == [(3, width)]
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("row", [LLAMA, DEEPSEEK_V4], ids=repr)
def test_a_hook_on_the_embeddings_sees_the_batchs_own_shape(row):
    """NEFTune scales its noise by it."""
    model, shapes = warmed_up(row), set()
    model.get_input_embeddings().register_forward_hook(lambda _, __, y: shapes.add(y.shape[:2]))
    for _ in range(3):
        train_step(model, rows_of(20, 7, 13))
    assert shapes == {(3, 20)} and replayed(model)


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON, GEMMA3, GPT_OSS, DEEPSEEK_V3, DEEPSEEK_V4], ids=repr)
def test_a_replayed_step_is_the_unpatched_models(row):
    model, batch = warmed_up(row, "non-reentrant"), rows_of(20, 7, 13)
    train_step(model, rows_of(5, 9, 11))
    with launches() as launched:
        assert_replay_is_the_unpatched_step(model, batch, AUTOCAST)
    assert replayed(model) == 2
    if ON_GPU:
        row.assert_kernels_ran(launched)


def assert_replay_is_the_unpatched_step(model, batch, autocast=None):
    """`assert_met_by` would share the routers' choices, which keeps the layers from being replayed."""
    Expected(model, batch, autocast=autocast).assert_met_in(step(model, batch, autocast=autocast))


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
def test_a_replayed_step_whose_loss_begins_to_read_the_padding(checkpointing):
    def objective(output):
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    model, batch = warmed_up(LLAMA, checkpointing), rows_of(20, 7, 13)
    Expected(model, batch, objective, AUTOCAST).assert_met_in(step(model, batch, objective, AUTOCAST))
    assert replayed(model) == 1


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON, QWEN3_MOE], ids=repr)
def test_a_replayed_step_with_dropout_can_be_repeated_for_a_read(row):
    model, batch = warmed_up(row, "non-reentrant", dropout=0.3), rows_of(20, 7, 13)
    with torch.autocast(DEVICE, AUTOCAST, enabled=ON_GPU):
        output = model(**batch)
    real = batch["attention_mask"].bool()
    before = output.logits[real].tolist()
    assert output.logits.isfinite().all() and output.logits[real].tolist() == before
    assert replayed(model) == 1


def recording(model):
    """Transformers installs its hooks in the first step that records, and the decoder then starts anew."""
    train_step(model)
    model.zero_grad()
    assert not replayed(model)
    return model


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_the_routers_loss(checkpointing):
    model = recording(warmed_up(QWEN3_MOE, checkpointing, **ROUTERS_LOSS))
    assert_same_as_without_graphs(model, three_buckets, replays=5)
    assert dropped(model)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("unpad", [True, False], ids=["flattened", "padded"])
def test_a_replayed_step_with_the_routers_loss_is_the_unpatched_models(unpad, checkpointing, monkeypatch):
    # A replay cannot be made to share the routers' choices, and in 16 bits their near-ties flip.
    monkeypatch.setitem(globals(), "AUTOCAST", None)
    model = warmed_up(QWEN3_MOE, checkpointing, switches={"unpad": unpad}, **ROUTERS_LOSS)
    for seed in (1, 2, 3):
        train_step(model, rows_of(20, 7, 13, seed=seed))
    before = replayed(model)
    assert_replay_is_the_unpatched_step(model, rows_of(20, 7, 13))
    assert replayed(model) == before + 1


def test_router_logits_may_be_asked_for_in_some_steps_only():
    def work(model):
        results = []
        for seed, asked in enumerate((False, True, False, True, True)):
            with torch.autocast(DEVICE, AUTOCAST, enabled=ON_GPU):
                output = model(**rows_of(20, 7, 13, seed=seed), output_router_logits=asked)
            output.loss.backward()
            assert len(output.router_logits or ()) == 2 * asked
            results += [output.loss, *(output.router_logits or ())]
        # Read last, since a later replay must not have written to them.
        return [x.float().square().mean() for x in results]

    assert_same_as_without_graphs(recording(warmed_up(QWEN3_MOE, **ROUTERS_LOSS)), work, replays=5)


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
def test_hidden_states_are_recorded_in_a_replay(checkpointing):
    def work(model):
        losses = []
        for seed in range(3):
            batch = rows_of(20, 7, 13, seed=seed)
            with torch.autocast(DEVICE, AUTOCAST, enabled=ON_GPU):
                states = model(**batch, output_hidden_states=True).hidden_states
            assert len(states) == 3
            losses += [x[batch["attention_mask"].bool()].float().square().mean() for x in states]
            sum(losses[-3:]).backward()
        return losses

    model = warmed_up(LLAMA, checkpointing, output_hidden_states=True)
    assert_same_as_without_graphs(recording(model), work, replays=3)


@pytest.mark.parametrize("lengths", [(20, 7, 13), (32, 32)], ids=["packed", "full rows"])
@pytest.mark.parametrize("first", [0, 3], ids=["from the start", "once it is replayed"])
def test_a_hook_on_router_logits_sees_and_changes_the_whole_gradient(lengths, first, monkeypatch):
    monkeypatch.setitem(globals(), "AUTOCAST", None)

    def work(model):
        for turn in range(5):
            model.zero_grad()
            output = model(**rows_of(*lengths, seed=turn))
            if turn >= first:
                output.router_logits[0].register_hook(lambda gradient: gradient.tanh() * 3)
                output.router_logits[1].retain_grad()
            output.loss.backward()
            if turn >= first:
                yield {"retained": output.router_logits[1].grad, **taken_gradients(model)}

    model = QWEN3_MOE.build(**ROUTERS_LOSS)
    expected = list(work(model))
    kernelgraft.apply_kernels(model)
    torch.testing.assert_close(list(work(model)), expected, rtol=1e-3, atol=1e-4)
    assert bool(replayed(model)) == bool(first) and "hook" in codes_of(model, "cuda_graphs")


def with_adapted_experts(checkpointing, **switches):
    model = QWEN3_MOE.build(**ROUTERS_LOSS)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = with_lora(model, target_modules=[], target_parameters=targets)
    kernelgraft.apply_kernels(model, strict=True, **switches)
    train_step(model)
    return recording(model)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_on_experts(checkpointing):
    def work(model):
        losses = three_buckets(model)
        halve_the_scale(model)
        return losses + one_step(model) + one_step(model)

    assert_same_as_without_graphs(with_adapted_experts(checkpointing), work, replays=7)


def test_experts_that_peft_adapts_are_not_replayed():
    model = with_adapted_experts(False, lora=False)
    train_step(model)
    assert not replayed(model) and "adapter" in codes_of(model, "cuda_graphs")


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16], ids=str)
def test_wide_experts_are_replayed_in_either_16_bit_format(autocast, monkeypatch):
    monkeypatch.setitem(globals(), "AUTOCAST", autocast)
    model = recording(warmed_up(QWEN3_MOE, hidden_size=256, moe_intermediate_size=256, **ROUTERS_LOSS))
    assert_same_as_without_graphs(model, three_buckets, replays=5)


def summed(model):
    losses = [
        loss_of(model, rows_of(*rows, seed=len(rows) + rows[0]))
        for rows in ((20, 7, 13), (9, 30, 3), (40, 41, 5))
    ]
    sum(losses).backward()
    return losses


def oldest_first(model):
    losses = [loss_of(model, rows_of(*rows, seed=rows[0])) for rows in ((20, 7, 13), (9, 30, 3))]
    for loss in losses:
        loss.backward()
    return losses


def twice_backward(model):
    loss = loss_of(model, rows_of(20, 7, 13))
    loss.backward(retain_graph=True)
    loss.backward()
    return [loss]


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
@pytest.mark.parametrize(("work", "replays"), [(summed, 3), (oldest_first, 2), (twice_backward, 1)])
def test_backward_passes_in_any_order(work, replays, checkpointing):
    model = warmed_up(LLAMA, checkpointing, dropout=0.3, switches={"fused_loss": False})
    assert_same_as_without_graphs(model, work, replays)


def test_the_adapter_may_change_before_the_backward_pass():
    def work(model):
        losses = [loss_of(model, rows_of(20, 7, 13, seed=seed)) for seed in range(2)]
        halve_the_scale(model)
        losses.append(loss_of(model, rows_of(20, 7, 13)))
        sum(losses).backward()
        return losses

    assert_same_as_without_graphs(warmed_up(dropout=0.0), work, replays=3)


def test_dense_rows_are_replayed_as_they_are_or_filled_up_to_a_bucket():
    def work(model):
        return [train_step(model, rows_of(length, seed=length)) for length in (64, 64, 40, 50, 64)]

    model = warmed_up()
    assert_same_as_without_graphs(model, work, replays=4)
    assert len(state_of(model).recordings.by_shape) == 2


def test_without_buckets_only_the_shape_of_most_steps_is_captured():
    def steps_of(*widths):
        return lambda model: [train_step(model, rows_of(width, 7)) for width in widths]

    model = warmed_up(switches={"unpad": False})
    assert_same_as_without_graphs(model, steps_of(20, 64, 22, 22, 21, 21, 22), replays=0)
    assert "varying_shapes" in codes_of(model, "cuda_graphs")
    assert_same_as_without_graphs(model, steps_of(22, 22, 22, 9, 22), replays=2)
    steps_of(10, 11, 12, 13, 14)(model)
    assert state_of(model).recordings is None


@pytest.mark.parametrize("number", [numpy.float32, torch.tensor, lambda x: torch.tensor(x, device=DEVICE)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_setting_that_is_an_array_or_a_tensor_is_followed(number, in_place):
    def work(model):
        losses, layer = [], decoder_of(model).layers[1]
        layer.residual_multiplier = number(1.0)
        for _ in range(2):
            losses += [train_step(model) for _ in range(3)]
            if in_place:
                layer.residual_multiplier *= 0.5
            else:
                layer.residual_multiplier = layer.residual_multiplier * 0.5
        return losses

    granite = dataclasses.replace(LLAMA, model_type="granite")
    assert_same_as_without_graphs(warmed_up(granite), work, replays=6)


def test_two_threads_that_share_the_model():
    def work(model):
        def gradient(seed):
            weight = decoder_of(model).layers[0].mlp.up_proj.weight
            with contextlib.nullcontext() if ON_GPU else reference_only():
                return torch.autograd.grad(loss_of(model, rows_of(20, 7, 13, seed=seed)), weight)[0]

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(gradient, range(24)))

    assert_same_as_without_graphs(warmed_up(), work, replays=24)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
def test_two_forward_passes_on_two_streams(checkpointing):
    def work(model):
        losses, streams = one_step(model), [torch.cuda.Stream() for _ in range(2)]
        batches = [rows_of(20, 7, 13, seed=seed) for seed in range(2)]
        for stream, batch in zip(streams, batches, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                losses.append(loss_of(model, batch))
        torch.cuda.synchronize()
        sum(losses[1:]).backward()
        torch.cuda.synchronize()
        return losses

    model = warmed_up(LLAMA, checkpointing)
    replay = capture.Graph.replay
    with pytest.MonkeyPatch.context() as patch:
        # The first pass is still running when the second starts.
        patch.setattr(capture.Graph, "replay", lambda graph: (torch.cuda._sleep(10**8), replay(graph)))
        assert_same_as_without_graphs(model, work, replays=3)


@pytest.mark.gpu
def test_deterministic_algorithms(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_as_without_graphs(warmed_up(), three_buckets, replays=5)
    finally:
        torch.use_deterministic_algorithms(False)


ON_ANOTHER_ALLOCATOR = """
from step.test_graphs import codes_of, replayed, train_step, warmed_up
model = warmed_up()
assert train_step(model).isfinite() and not replayed(model)
assert codes_of(model, "cuda_graphs") == {"allocator"}
"""


@pytest.mark.gpu
def test_the_real_asynchronous_allocator():
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", ON_ANOTHER_ALLOCATOR], env=os.environ | settings, check=True)


def test_an_allocator_without_pools(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    model = warmed_up()
    train_step(model)
    assert not replayed(model) and "allocator" in codes_of(model, "cuda_graphs")


def evaluate(model):
    with torch.no_grad():
        loss_of(model.eval(), rows_of(9, 4))
    model.train()


def generate(model):
    """By Transformers' own decoding, whose memory cannot be foreseen."""
    tokens, with_a_gap = rows_of(5)["input_ids"], torch.tensor([[1, 1, 0, 1, 1]], device=DEVICE)
    model.eval().generate(input_ids=tokens, attention_mask=with_a_gap, max_new_tokens=2, do_sample=False)
    model.train()


def halve_the_scale(model):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(0.5)


def set_adapter(model):
    torch.manual_seed(3)
    model.add_adapter(
        "other", peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    )
    model.set_adapter("other")


def merge_and_unload(model):
    model.merge_and_unload().requires_grad_()


def move_away_and_back(model):
    held = [parameter.data for parameter in model.parameters()]
    model.double().float()
    for tensor in held:
        tensor.zero_()


def assign_weights(model):
    model.load_state_dict({name: 1.1 * value for name, value in model.state_dict().items()}, assign=True)


def load_weights(model):
    model.load_state_dict({name: 1.1 * value for name, value in model.state_dict().items()})


def unfreeze_a_norm(model):
    decoder_of(model).layers[1].input_layernorm.weight.requires_grad_()


def change_a_setting(model):
    decoder_of(model).layers[1].self_attn.scaling *= 3


def add_a_bias(model):
    layer = decoder_of(model).layers[1].self_attn.k_proj
    layer.bias = torch.nn.Parameter(torch.ones(layer.out_features, device=DEVICE))


def turn_dropout_off(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def start_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # The decoder is recognised anew, and starts from its first step.
    train_step(model)
    if not replayed(model):
        never_replay(model)


def run_without_the_adapter(model):
    with torch.no_grad(), model.disable_adapter():
        loss_of(model, rows_of(9, 4) | {"use_cache": False})


KEEPS_THE_GRAPHS = (load_weights, run_without_the_adapter, evaluate)


@pytest.mark.parametrize(
    "change",
    [
        *KEEPS_THE_GRAPHS, generate, halve_the_scale, set_adapter, merge_and_unload,
        move_away_and_back, assign_weights, unfreeze_a_norm, change_a_setting, turn_dropout_off,
        start_checkpointing, add_a_bias,
    ],
    ids=lambda change: change.__name__,
)  # fmt: skip
def test_a_change_between_two_steps(change):
    model, pools = warmed_up(dropout=0.3), []

    def work(each):
        losses = [train_step(each)]
        pools.append(state_of(model).recordings)
        each.zero_grad()
        change(each)
        return [*losses, train_step(each), train_step(each)]

    assert_same_as_without_graphs(model, work, replays=3)
    assert (state_of(model).recordings is pools[-1]) == (change in KEEPS_THE_GRAPHS)


def test_a_helper_replaced_after_the_capture_runs(monkeypatch):
    model = warmed_up(switches={"rope": False, "attention": False, "unpad": False})
    batch = rows_of(64)
    train_step(model, batch)
    before = train_step(model, batch)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x)
    assert train_step(model, batch) != before
    assert replayed(model) == 2


class _Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def a_hook(model):
    return decoder_of(model).layers[1].mlp.register_forward_hook(lambda module, args, output: 2 * output)


@contextlib.contextmanager
def selective_checkpointing(model):
    contexts = torch.utils.checkpoint.noop_context_fn
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    train_step(model)
    yield


@pytest.mark.parametrize(
    ("hindrance", "code"),
    [
        (a_hook, "hook"),
        (lambda _: _Watching(), "traced"),
        (lambda _: torch.autograd.graph.save_on_cpu(), "checkpointing"),
        (selective_checkpointing, "checkpointing"),
    ],
    ids=["hook", "function mode", "offloading", "selective checkpointing"],
)
def test_the_layers_run_as_before_and_the_report_says_why(hindrance, code):
    model = warmed_up()
    train_step(model)
    with hindrance(model):
        assert train_step(model).isfinite()
    assert replayed(model) == 1
    assert codes_of(model, "cuda_graphs") == {code}


@pytest.mark.parametrize("checkpointing", [None, slow_unless(False, "non-reentrant")])
@pytest.mark.parametrize("row", [*MAMBA_MODELS, *KDA_MODELS], ids=repr)
def test_layers_with_a_recurrence(row, checkpointing):
    batches = [rows_of(20, 7, 13, seed=seed) for seed in range(2)] + [rows_of(7, 20, 13)]
    model = warmed_up(row, checkpointing, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    waits = any(hasattr(module, "get_pooled_states") for module in model.modules())
    replays = 0 if waits else 3
    assert waits == ("waits for the GPU" in report_on(model, "cuda_graphs"))
    assert_same_as_without_graphs(model, lambda each: [train_step(each, rows) for rows in batches], replays)


def test_a_cache_and_an_unrecognised_layer():
    model = warmed_up()
    train_step(model, rows_of(20, 7) | {"use_cache": True})
    assert not replayed(model) and "cache" in codes_of(model, "cuda_graphs")
    model = warmed_up(NEMOTRON_H, switches={"linear_attention": False})
    assert "left alone: it has a NemotronHMamba2Mixer" in report_on(model, "cuda_graphs")


def test_the_threshold_is_printed_and_holds(monkeypatch):
    model = warmed_up()
    weights = sum(p.numel() for p in model.model.layers[0].parameters())
    speed = graphs.hardware.matmul_speed(model.device)
    tokens = 100.5 * (1 if ON_GPU else threshold.FLOAT32_COST)
    monkeypatch.setitem(threshold.BREAK_EVEN, (False, False), tokens * weights / speed)
    assert f"up to {int(tokens)} tokens" in report_on(model, "cuda_graphs")
    train_step(model, rows_of(60, 50))
    assert not replayed(model) and "large_batch" in codes_of(model, "cuda_graphs")
    train_step(model, rows_of(30, 20))
    assert replayed(model) == 1


def test_the_number_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 2)
    model = warmed_up()
    assert_same_as_without_graphs(model, three_buckets, replays=4)
    assert "varying_shapes" in codes_of(model, "cuda_graphs")


def failing_capture(monkeypatch, method, at_call, fault):
    original, calls = getattr(layer_graphs.DetachedRun, method), []

    def failing(run, *args, **kwargs):
        result = original(run, *args, **kwargs)
        calls.append(None)
        if len(calls) == at_call:
            fault()
        return result

    monkeypatch.setattr(layer_graphs.DetachedRun, method, failing)


def run_out_of_memory():
    if ON_GPU:
        torch.empty(2**42, dtype=torch.uint8, device=DEVICE)
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("__init__", run_out_of_memory),
        ("gradients", run_out_of_memory),
        pytest.param(
            "__init__", lambda: torch.ones(1, device=DEVICE).item(), marks=pytest.mark.gpu, id="a wait"
        ),
    ],
)
def test_a_failed_capture_ends_replay_and_not_the_job(method, fault, monkeypatch):
    model = warmed_up(dropout=0.3)
    # Two calls check the first layer, and the fourth comes when another graph has been replayed or captured.
    failing_capture(monkeypatch, method, 4, fault)
    with pytest.warns(UserWarning, match="stops using cuda_graphs .* capturing a layer failed"):
        assert_same_as_without_graphs(model, one_step, replays=0)
    assert all(loss.isfinite() for loss in three_buckets(model)) and not replayed(model)
    assert "capture_failed" in codes_of(model, "cuda_graphs")


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_replay_that_differs_is_never_used(method, monkeypatch):
    original = getattr(layer_graphs.LayerGraphs, method)

    def wrong(*args, **kwargs):
        *others, last = original(*args, **kwargs)
        return [*others, last * 1.02]

    monkeypatch.setattr(layer_graphs.LayerGraphs, method, wrong)
    with pytest.warns(UserWarning, match="differs from an ordinary run"):
        assert_same_as_without_graphs(warmed_up(), one_step, replays=0)


def test_a_trial_that_fails_leaves_an_earlier_pass_its_gradients(monkeypatch):
    model = warmed_up()

    def overwrite_the_pool_and_fail(*_):
        ((first, *_),) = state_of(model).recordings.by_shape.values()
        first.forward([x.flip(1) if x.is_floating_point() else x for x in first.inputs])
        raise torch.OutOfMemoryError

    def work(each):
        losses = [loss_of(each, rows_of(20, 7, 13))]
        if each is model:
            # As when a budget has a layer recomputed for the first time.
            state_of(model).recordings.trusted.clear()
            monkeypatch.setattr(recordings, "check_replay", overwrite_the_pool_and_fail)
        losses.append(loss_of(each, rows_of(40, 41, 5)))
        sum(losses).backward()
        return losses

    with pytest.warns(UserWarning, match="capturing a layer failed"):
        assert_same_as_without_graphs(model, work, replays=1)


def test_a_layer_that_waits_for_the_gpu_is_not_captured():
    skip_if_it_keeps_its_padding(QWEN3_NEXT)
    model = QWEN3_NEXT.build()
    model.set_experts_implementation("eager")
    kernelgraft.apply_kernels(model, experts=False)
    for _ in range(2):
        train_step(model)
    assert not replayed(model) and "host_sync" in codes_of(model, "cuda_graphs")


def with_capacity(monkeypatch, capacity):
    """For the graphs' own rule, which decides where no memory plan does."""
    monkeypatch.setattr(streams, "has_own_memory", lambda _: False)
    monkeypatch.setattr(capture.Pool, "memory", lambda _: ROOMY._replace(capacity=capacity))


def test_nothing_is_captured_without_room_to_spare(monkeypatch):
    model = warmed_up()
    with_capacity(monkeypatch, state_of(model).memory.standing)
    assert_same_as_without_graphs(model, three_buckets, replays=0)
    assert "memory" in codes_of(model, "cuda_graphs")


def test_a_long_batch_gets_the_pool_only_if_it_needs_it(monkeypatch):
    model = warmed_up()
    train_step(model)
    state = state_of(model)
    state.threshold = 64 * (1 if ON_GPU else threshold.FLOAT32_COST)
    with_capacity(monkeypatch, 8 * (state.memory.standing + state.recordings.pool.bytes))
    train_step(model, rows_of(40, 40))
    assert state.recordings is not None
    # As wide as the next, but its layers never see the padding.
    train_step(model, rows_of(50, *[2] * 19))
    assert state.recordings is not None
    train_step(model, rows_of(*[50] * 20))
    assert state.recordings is None


def test_the_phases():
    model = LLAMA.build(num_hidden_layers=1)
    kernelgraft.apply_kernels(model)
    evaluate(model)
    phases = [state_of(model).phase]
    for action in (train_step, train_step, generate, train_step, generate, train_step):
        action(model)
        phases.append(state_of(model).phase)
    names = "WARM_UP ACTIVE ACTIVE ACTIVE ACTIVE BACK_OFF ACTIVE"
    assert [phase.name for phase in phases] == names.split()
    assert codes_of(model, "cuda_graphs") == {"back_off"}


def test_passes_without_gradients_are_replayed_beside_training():
    """As in DPO with LoRA: the reference's pass comes between the policy's forward and backward passes."""
    model, pools = warmed_up(dropout=0.0), set()
    plain = unpatched_copy(model)
    for seed in range(5):
        batch, results = rows_of(20, 7, 13, seed=seed), []
        for each in (model, plain):
            loss = loss_of(each, batch)
            with torch.no_grad():
                with each.disable_adapter():
                    reference = loss_of(each, batch)
                with torch.inference_mode() if seed == 4 else torch.no_grad():
                    evaluation = loss_of(each.eval(), batch)
            each.train()
            loss.backward()
            results.append({"losses": torch.stack([loss, reference, evaluation]), **taken_gradients(each)})
            # The graphs must read the live weights.
            for parameter in each.parameters():
                parameter.data *= 1.02
        tolerance = 8 * torch.finfo(AUTOCAST).eps if ON_GPU else 1e-4
        assert agree(*(list(result.values()) for result in results), tolerance)
        assert reference != evaluation
        pools.add(state_of(model).recordings)
    histories = step_state(decoder_of(model)).histories
    counts = {tuple(mode): history.replayed for mode, history in histories.items()}
    # A first pass warms up, and two more show that a bucket is worth its capture.
    assert counts == {(True, True): 5, (True, False): 2, (False, False): 2} and len(pools) == 1


@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT, DEEPSEEK_V4, GEMMA4], ids=repr)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_teacher_is_replayed(row, mode):
    skip_if_it_keeps_its_padding(row)
    teacher, results = row.build().eval(), []
    kernelgraft.apply_kernels(teacher)
    with mode():
        for seed in (0, 1, 2, 3, 2):
            results.append(loss_of(teacher, rows_of(20, 7, 13, seed=seed)))
    assert replayed(teacher) == 2, report_on(teacher, "cuda_graphs")
    assert results[4] == results[2] != results[3]


def test_a_batch_uses_a_larger_buckets_graphs_until_a_capture_would_have_paid(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_BORROWED", 64)
    monkeypatch.setattr(threshold, "MOST_TOKENS", 128 if ON_GPU else 128 * threshold.FLOAT32_COST)
    model, small, captured = warmed_up(num_hidden_layers=1), rows_of(20, 7, 13), []
    train_step(model, rows_of(60, 50))
    assert_replay_is_the_unpatched_step(model, small, AUTOCAST)
    for _ in range(state_of(model).threshold // 64):
        train_step(model, small)
        captured.append({shape.tokens for shape in state_of(model).recordings.by_shape})
    assert captured[-2:] == [{128}, {64, 128}]


def test_planning_changes_nothing():
    model, batch = warmed_up(), rows_of(20, 7, 13)
    train_step(model)
    decoder, graphs = decoder_of(model), state_of(model)
    (part,) = parts_of(decoder)
    call = Call(decoder, {"attention_mask": batch["attention_mask"]}, batch["input_ids"], part.cache_name)
    before = copy.deepcopy(call.state), dict(vars(graphs)), list(graphs.recent)
    with torch.autocast(DEVICE, AUTOCAST, enabled=ON_GPU):
        first, second = (
            plan_step(call, Tokens.of(call), Switches(part.unpad, graphs, None)) for _ in range(2)
        )
    assert (first.replays, first.tokens, first.shape) == (True, 64, second.shape)
    assert (call.state, vars(graphs), list(graphs.recent)) == before


def test_a_job_that_keeps_discarding_its_graphs_stops_capturing():
    model = warmed_up(num_hidden_layers=1)
    for _ in range(16):
        train_step(model)
        generate(model)
    assert replayed(model) == 5


@pytest.mark.parametrize("end", ["undo", "del"])
def test_the_pool_goes_with_the_patch_or_the_model(end):
    model = warmed_up(dropout=0.0)
    loss = loss_of(model, rows_of(20, 7, 13))
    loss.backward()
    pool = weakref.ref(state_of(model).recordings.pool)
    gc.collect()
    gc.disable()
    try:
        if end == "undo":
            kernelgraft.apply_kernels(model).undo()
        del model
        assert pool() is None
    finally:
        gc.enable()


def test_weights_changed_before_the_backward_pass_are_an_error_as_in_pytorch():
    model = warmed_up()
    loss = loss_of(model, rows_of(20, 7, 13))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="in-place"):
        loss.backward()


def test_trainer_with_evaluation_and_resuming(tmp_path):
    def run(name, resume=None, **switches):
        model = LLAMA.build(lora=True, num_hidden_layers=1)
        settings = {
            "max_steps": 8,
            "save_strategy": "steps",
            "save_steps": 4,
            "eval_strategy": "steps",
            "eval_steps": 4,
        }
        args = arguments(
            tmp_path / name, checkpointing=True, bf16=ON_GPU, kernelgraft_config=switches, **settings
        )
        trainer = make_trainer(model, args)
        trainer.train(resume)
        return torch.tensor(logged_losses(trainer)), replayed(model)

    expected, _ = run("plain", cuda_graphs=False)
    for name, resume, replays in (
        ("whole", None, 7),
        ("resumed", str(tmp_path / "whole" / "checkpoint-4"), 3),
    ):
        losses, count = run(name, resume)
        assert count == replays
        torch.testing.assert_close(
            losses, expected, rtol=torch.finfo(AUTOCAST).eps / 2 if ON_GPU else 1e-5, atol=0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [None, "non-reentrant"])
def test_memory_stops_growing_over_two_thousand_steps_of_random_lengths(checkpointing):
    model, rng = (
        warmed_up(LLAMA, checkpointing, dropout=0.1, hidden_size=256, intermediate_size=1024),
        random.Random(0),
    )
    # The allocator's own cache has met the largest loss by then.
    train_step(model, rows_of(*[256] * 3, 255))
    known, sizes = 0, []
    for seed in range(2000):
        train_step(model, rows_of(*(rng.randint(16, 256) for _ in range(4)), seed=seed))
        model.zero_grad()
        recordings = state_of(model).recordings
        if len(recordings.by_shape) > known:
            known, sizes = len(recordings.by_shape), []
        sizes.append((torch.cuda.memory_reserved(), torch.cuda.memory_allocated()))
    assert replayed(model) == 2001 and known <= 24 and len(sizes) > 100
    reserved, allocated = zip(*sizes, strict=True)
    assert max(reserved) == reserved[0] and max(allocated) == allocated[0]

    pool = tuple(recordings.pool.handle)
    del recordings
    generate(model)
    assert not [
        segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) == pool
    ]
