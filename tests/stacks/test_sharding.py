"""Sharded models in one process. The second rank is imitated, and holds the same shards."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from peft.utils.other import fsdp_auto_wrap_policy
from support import DEVICE, ON_GPU
from support.generation import forced
from support.graphs import codes_of, decoded, dropped, replayed, report_on, with_graphs  # noqa: F401
from support.guards import assert_alike
from support.models import LINEAR_LAYERS, LLAMA, NEMOTRON, slow_unless, with_lora
from support.older import skip_if_it_keeps_its_padding
from support.runs import Version, llama_first
from support.sharding import two_ranks  # noqa: F401
from support.steps import right_padded, step, unpatched_copy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import kernelgraft
from kernelgraft.graft.fallbacks import Code
from kernelgraft.swaps import relu_squared_mlp
from kernelgraft.swaps.loss.fused import loss_only

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed"),
    pytest.mark.usefixtures("with_graphs"),
]
PLACE = torch.device(DEVICE, 0) if ON_GPU else torch.device(DEVICE)


def last_gradients(wrapped):
    for _ in range(3):
        wrapped.zero_grad()
        wrapped(**right_padded(), use_cache=False).loss.backward()
    gradients = [p.grad for p in wrapped.parameters() if p.grad is not None]
    return torch.cat([(x.to_local() if hasattr(x, "to_local") else x).flatten() for x in gradients])


def assert_same_gradients(wrap, model):
    expected = last_gradients(wrap(copy.deepcopy(model)))
    kernelgraft.apply_kernels(model)
    torch.testing.assert_close(last_gradients(wrap(model)), expected, rtol=1e-3, atol=1e-5)
    assert not replayed(model) and "sharded" in report_on(model, "cuda_graphs")


def fsdp1(policy=lambda _: None, **options):
    return lambda model: FullyShardedDataParallel(
        model, auto_wrap_policy=policy(model), device_id=PLACE, **options
    )


def by_layer(_):
    return functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})


def by_size(_):
    return functools.partial(size_based_auto_wrap_policy, min_num_params=30_000)


def fsdp2_around_the_decoder(model):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
    fully_shard(model.model, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize(
    "wrap",
    [fsdp2_around_the_decoder, fsdp1(), fsdp1(by_size, use_orig_params=True)],
    ids=["FSDP2", "FSDP1's defaults", "FSDP1 by size"],
)
def test_a_unit_that_is_larger_than_a_layer(wrap):
    assert_same_gradients(wrap, LLAMA.build())


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize(("lora", "reentrant"), [(False, False), (True, False), (False, True)])
def test_fsdp1_with_checkpointing(lora, reentrant):
    model = LLAMA.build(lora=lora)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(fsdp1(fsdp_auto_wrap_policy if lora else by_layer, use_orig_params=True), model)


def under_zero(model):
    """Mark the model as ZeRO-1 and ZeRO-2 do. Returns a list that gets each gradient's name as it arrives."""
    arrived = []
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if parameter.requires_grad:
            parameter.param_idx_in_group = index
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrived.append(name))
    return arrived


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("reentrant", [None, slow_unless(False, False), slow_unless(False, True)])
@pytest.mark.parametrize("lora", [False, True])
@llama_first
def test_under_zero_a_replay_keeps_the_gradients_order_of_arrival(row, lora, reentrant):
    model = with_lora(row.build(), target_modules=LINEAR_LAYERS) if lora else row.build()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    kernelgraft.apply_kernels(model)
    arrived, steps = under_zero(model), []
    for _ in range(4):
        steps.append((step(model, right_padded() | {"use_cache": False}), list(arrived)))
        arrived.clear()
    # The second step shows the order.
    assert replayed(model) == 2 and all(order == steps[0][1] for _, order in steps)
    assert_alike(steps[-1][0], step(unpatched_copy(model), right_padded()))


@pytest.mark.usefixtures("two_ranks")
def test_under_zero_a_capture_recomputes_with_the_parameters_of_its_forward_pass(monkeypatch):
    """ZeRO's marks on the parameters decide whether Nemotron's MLP is fused, and their aliases have none."""
    skip_if_it_keeps_its_padding(NEMOTRON)
    monkeypatch.setattr(relu_squared_mlp, "has_kernels", lambda _: True)
    model = NEMOTRON.build(**NEMOTRON.shallow, use_cache=False)
    model.gradient_checkpointing_enable()
    kernelgraft.apply_kernels(model)
    under_zero(model)
    steps = [step(model, right_padded()) for _ in range(3)]
    assert replayed(model) == 1
    assert_alike(steps[-1], step(unpatched_copy(model), right_padded()))


@pytest.mark.usefixtures("two_ranks")
def test_under_zero_nothing_is_replayed_after_an_order_that_lacks_a_gradient():
    model = LLAMA.build(**LLAMA.shallow, use_cache=False)
    kernelgraft.apply_kernels(model)
    under_zero(model)
    step(model, right_padded())
    model(**right_padded()).loss.backward(inputs=[model.model.layers[0].input_layernorm.weight])
    assert_alike(step(model, right_padded()), step(unpatched_copy(model), right_padded()))
    assert not replayed(model) and Code.GRADIENT_ORDER in codes_of(model, "cuda_graphs")


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("reshards", [False, True])
def test_fsdp2_decodes_from_graphs_while_its_weights_stay_gathered(reshards):
    results, mesh = [], dist.device_mesh.init_device_mesh(DEVICE, (2,))
    for patched in (False, True):
        model = Version(patched).patch(LLAMA.build(**LLAMA.shallow).eval())
        units = [
            fully_shard(x, mesh=mesh, reshard_after_forward=reshards) for x in (*model.model.layers, model)
        ]
        for unit in units:
            unit.unshard()
        logits = forced(model, synced_gpus=False)["logits"]
        for unit in units:
            unit.reshard()
        # Only FSDP's hooks can gather the weights for this.
        results.append((logits, last_gradients(model.train())))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert decoded(model) == ((0, 0) if reshards else (11, 10))


def under_fsdp2(model):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
    return [fully_shard(x, mesh=mesh) for x in (*model.model.layers, model)][-1]


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    "wrap", [under_fsdp2, lambda model: (under_zero(model), model)[1]], ids=["FSDP2", "ZeRO-2"]
)
def test_predictions_after_evaluations_that_wanted_only_the_loss(wrap, declared):
    results = []
    for patched in (False, True):
        model = wrap(Version(patched).patch(LLAMA.build(**LLAMA.shallow, use_cache=False)))
        model(**right_padded()).loss.backward()
        with torch.no_grad():
            for _ in range(3):
                with loss_only(model) if declared else contextlib.nullcontext():
                    model.eval()(**right_padded())
            results.append(model(**right_padded()).logits.cpu().numpy())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert bool(dropped(model)) == (declared or wrap is not under_fsdp2)
