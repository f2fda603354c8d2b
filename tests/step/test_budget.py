"""Under checkpointing, the layers whose activations fit the budget are not recomputed."""

import pytest
import torch
from support import DEVICE, ON_GPU, launches
from support.graphs import replayed, report_on
from support.models import LLAMA, QWEN3_NEXT
from support.steps import a_batch, assert_bit_identical, step
from support.training import arguments, make_trainer
from test_graphs import assert_same_as_without_graphs, oldest_first, three_buckets, warmed_up

import kernelgraft
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.step.memory.footprint import Allocations
from kernelgraft.step.memory.plan import GIB

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def checkpointed(row=LLAMA, reentrant=False, **changes):
    model = row.build(**changes)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def dense(width):
    tokens = torch.randint(3, 100, (2, width), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": tokens, "use_cache": False}


def held_by_the_decoder(model, batch, budget):
    kernelgraft.apply_kernels(model, activation_budget=budget / GIB, cuda_graphs=False)
    model.model(**batch)
    with Allocations() as made:
        output = model.model(**batch)
    assert output.last_hidden_state.requires_grad
    return made.still_held()


def test_as_many_layers_are_kept_as_fit_at_this_token_count():
    model = checkpointed(num_hidden_layers=4)
    with reference_only():
        least, most = (held_by_the_decoder(model, dense(16), budget) for budget in (0, GIB))
        layer = (most - least) / 4
        budget = 2.7 * layer
        assert held_by_the_decoder(model, dense(16), budget) - least == pytest.approx(2 * layer, rel=0.02)
        for width in (4, 30, 100):
            extra = held_by_the_decoder(model, dense(width), budget) - held_by_the_decoder(
                model, dense(width), 0
            )
            assert extra <= budget and (extra == 0) == (width == 100)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_kept_layer_runs_once_and_gives_the_same_step(reentrant):
    model, results, counts = checkpointed(reentrant=reentrant, lora=True, attention_dropout=0.2), [], []
    for budget in (None, 1):
        kernelgraft.apply_kernels(model, activation_budget=budget, cuda_graphs=False)
        with launches() as launched:
            results.append(step(model))
        counts.append(launched["norm_forward"])
    assert counts == [9, 5]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert "up to 1 GiB" in report_on(model, "activation_budget")


def test_measuring_a_layer_records_no_output():
    model = checkpointed(QWEN3_NEXT, output_router_logits=True, output_hidden_states=True)
    kernelgraft.apply_kernels(model)
    with reference_only():
        expected = model(**a_batch())
        kernelgraft.apply_kernels(model, activation_budget=1)
        found = model(**a_batch())
        # Reading the padding runs the model again, which must be on the same ops.
        assert_bit_identical(*((out.hidden_states, out.router_logits) for out in (found, expected)))


@pytest.mark.parametrize(("work", "replays"), [(three_buckets, 5), (oldest_first, 2)])
def test_kept_and_recomputed_layers_share_the_graphs_pool(work, replays, with_graphs):
    from support.graphs import state_of

    switches = {"activation_budget": (2e5 if ON_GPU else 5e5) / GIB}
    model = warmed_up(LLAMA, "non-reentrant", 0.3, switches, num_hidden_layers=4)
    assert_same_as_without_graphs(model, work, replays)
    patterns = [
        [layer.recompute for layer in layers] for layers in state_of(model).recordings.by_shape.values()
    ]
    assert [pattern for pattern in patterns if pattern[0] and not pattern[-1]], patterns
    assert replayed(model) == replays


def test_the_report_says_when_the_budget_cannot_act():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    assert not report_on(model, "activation_budget")
    kernelgraft.apply_kernels(model, activation_budget=2, strict=True)
    assert "checkpointing is off" in report_on(model, "activation_budget")
    model.gradient_checkpointing_enable()
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert "has a hook" in report_on(model, "activation_budget")


def test_through_the_trainer_flag(tmp_path):
    model = LLAMA.build(num_hidden_layers=1)
    args = arguments(tmp_path, checkpointing=True, kernelgraft_config='{"activation_budget": 0.5}')
    with launches() as launched:
        make_trainer(model, args).train()
    assert launched["norm_forward"] == 3


@pytest.mark.parametrize(
    ("value", "error"), [(True, TypeError), ("8", TypeError), (-1, ValueError), (float("nan"), ValueError)]
)
def test_a_budget_that_is_no_number_of_gib(value, error):
    model = LLAMA.build()
    with pytest.raises(error, match="activation_budget must be"):
        kernelgraft.apply_kernels(model, activation_budget=value)
    assert not kernelgraft.report(model).swapped
