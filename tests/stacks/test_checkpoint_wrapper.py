"""PyTorch's `checkpoint_wrapper`, which FSDP's activation checkpointing puts around layers or their parts."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support import DEVICE
from support.graphs import codes_of, dropped, with_graphs  # noqa: F401
from support.guards import assert_alike
from support.memory import card  # noqa: F401
from support.models import BERT, DEEPSEEK_V4, GEMMA4, LLAMA, NEMOTRON_H, QWEN3_NEXT, slow_unless
from support.older import skip_if_it_keeps_its_padding
from support.sharding import two_ranks  # noqa: F401
from support.steps import right_padded, step
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.fsdp import fully_shard

import kernelgraft
from kernelgraft.graft.fallbacks import Code
from kernelgraft.step.modules import decoder_in, layers_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed"),
    pytest.mark.usefixtures("with_graphs", "card"),
]
REENTRANT = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=wrappers.CheckpointImpl.REENTRANT)
KINDS = {
    "plain": wrappers.checkpoint_wrapper,
    "reentrant": REENTRANT,
    "offloading": lambda module: wrappers.offload_wrapper(wrappers.checkpoint_wrapper(module)),
}
# BERT's and Gemma 4's layers take more than the hidden state by position.
ROWS = [
    slow_unless(row in (LLAMA, BERT, GEMMA4), row)
    for row in (LLAMA, BERT, GEMMA4, NEMOTRON_H, QWEN3_NEXT, DEEPSEEK_V4)
]


def wrapped(model, wrapper=wrappers.checkpoint_wrapper, parts=False):
    chosen = layers_of(decoder_in(model))
    if parts:
        chosen = [part for layer in chosen for part in layer.children() if list(part.parameters())]
    wrappers.apply_activation_checkpointing(model, wrapper, chosen.__contains__)
    return model


def assert_packs_and_says_what_is_lost(model, prepare, run=step):
    expected = run(prepare(copy.deepcopy(model)), right_padded())
    kernelgraft.apply_kernels(model, offload=True)
    prepare(model)
    for _ in range(2):
        assert_alike(run(model, right_padded()), expected)
    assert dropped(model)
    assert codes_of(model, "cuda_graphs") == codes_of(model, "offload") == {Code.CHECKPOINTING}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_around_each_layer(row, kind):
    skip_if_it_keeps_its_padding(row)
    model = row.build(use_cache=False)
    assert_packs_and_says_what_is_lost(model, functools.partial(wrapped, wrapper=KINDS[kind]))


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_around_the_parts_of_each_layer(row):
    skip_if_it_keeps_its_padding(row)
    assert_packs_and_says_what_is_lost(row.build(use_cache=False), functools.partial(wrapped, parts=True))


@pytest.mark.usefixtures("two_ranks")
def test_as_a_unit_of_fsdp2():
    def sharded(model):
        mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
        for unit in (*layers_of(decoder_in(wrapped(model))), model):
            fully_shard(unit, mesh=mesh)
        return model

    def own_step(model, batch):
        return {name: x.to_local() if name != "loss" else x for name, x in step(model, batch).items()}

    assert_packs_and_says_what_is_lost(LLAMA.build(use_cache=False), sharded, own_step)


def test_a_reentrant_wrapper_is_the_first_to_reach_its_parameters():
    """DDP's reducer takes a second arrival for an error."""
    model, arrivals = wrapped(LLAMA.build(use_cache=False), REENTRANT), []
    kernelgraft.apply_kernels(model)
    weight = model.model.layers[0].mlp.up_proj.weight
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *_: arrivals.append(weight.grad is not None))
    step(model, right_padded())
    assert dropped(model) and arrivals == [True]
