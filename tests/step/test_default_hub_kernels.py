"""The step of a model with the Hub kernels that Transformers sets whenever it loads one on a GPU."""

from functools import partial

import pytest
from support import hub
from support.generation import assert_decodes_alike, forced
from support.graphs import codes_of, decoded, dropped, replayed, state_of
from support.hub import kernelize
from support.images import LLAVA
from support.memory import TILES
from support.models import DEEPSEEK_V4, LLAMA, MODELS, MODERNBERT, QWEN3_NEXT, WITHOUT_A_TABLE, slow_unless
from support.steps import Expected, a_batch, right_padded, step

from kernelgraft import apply_kernels, report
from kernelgraft.step.memory.plan import RECOMPUTE


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize(
    "row",
    [
        slow_unless(row in (LLAMA, QWEN3_NEXT, DEEPSEEK_V4, MODERNBERT), row)
        for row in (*MODELS, *WITHOUT_A_TABLE, MODERNBERT)
    ],
    ids=repr,
)
def test_unpadding_replay_and_the_report_are_as_without_hub_kernels(row, lora, with_graphs):
    def gains(load):
        apply_kernels(model := load(row.build(lora=lora)))
        for _ in range(3):
            step(model, right_padded(), autocast=with_graphs)
        found = report(model)
        entries = [*found.left, *found.swapped]
        return dropped(model), replayed(model), [(x.switch, x.code, len(x.fallbacks)) for x in entries]

    assert gains(kernelize) == gains(lambda model: model)


@pytest.mark.parametrize("activation", [True, False], ids=["our MLP", "the Hub's activation"])
def test_the_graphs_stay_when_the_hub_kernels_are_set_again(activation, with_graphs):
    """Transformers sets them at each change between `train` and `eval`."""
    expected = Expected(LLAMA.build(), right_padded(), autocast=with_graphs)
    apply_kernels(model := kernelize(LLAMA.build()), activation=activation)
    for _ in range(2):
        step(model, right_padded(), autocast=with_graphs)
    assert set(hub.calls) == (set() if activation else {"SiLU"})
    graphs = state_of(model).recordings
    expected.assert_met_in(step(kernelize(model), right_padded(), autocast=with_graphs))
    assert replayed(model) == 2 and state_of(model).recordings is graphs


def test_any_other_hub_kernel_that_runs_keeps_the_layers_from_being_replayed(with_graphs):
    apply_kernels(model := kernelize(LLAMA.build()), norm=False)
    for _ in range(3):
        step(model, right_padded(), autocast=with_graphs)
    assert not replayed(model) and "module" in codes_of(model, "cuda_graphs")


def test_layers_run_in_tiles(card):
    apply_kernels(model := kernelize(LLAMA.build()))
    step(model, a_batch(8))
    card.leave_room_for([RECOMPUTE] * len(card.plan.policies), TILES[2])
    Expected(LLAMA.build(), a_batch(8)).assert_met_in(step(model, a_batch(8)))
    assert card.plan.tile and not hub.calls


def test_a_model_with_a_hub_kernel_outside_its_layers_decodes_from_graphs(with_graphs):
    """LLaVA's is in its projector."""
    apply_kernels(model := kernelize(LLAVA.build().eval()))
    assert_decodes_alike(model, partial(forced, autocast=with_graphs), with_graphs)
    assert decoded(model)[1]
