"""When training ends, one summary says what acted, and what would bring back each gain that was lost."""

import subprocess
import sys

import pytest
from support.graphs import state_of, with_graphs  # noqa: F401
from support.models import LLAMA
from support.steps import right_padded, step
from support.training import arguments, make_trainer

import kernelgraft
from kernelgraft.graft.fallbacks import Code

pytestmark = pytest.mark.usefixtures("with_graphs")


def test_the_shares_and_a_remedy_for_each_loss(with_graphs):  # noqa: F811
    model = LLAMA.build(num_hidden_layers=1)
    kernelgraft.apply_kernels(model)
    assert not kernelgraft.report(model).summary
    for _ in range(3):
        step(model, right_padded(), autocast=with_graphs)
    step(model, right_padded() | {"use_cache": True})
    first, *losses = kernelgraft.report(model).summary.splitlines()
    assert "dropped 75% of the padding, which was 45% of all positions" in first
    assert "replayed 50% of 4 steps" in first
    assert [line.split()[0] for line in losses] == ["unpad", "cuda_graphs"]
    assert losses[0].endswith(f"1 of 4 steps: the call has a cache. Remedy: {Code.CACHE.remedy}.")


def test_trainer_shows_it_once_and_gives_the_graphs_memory_back(tmp_path, capsys):
    model = LLAMA.build(num_hidden_layers=1)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="its head has a hook"):
        make_trainer(model, arguments(tmp_path, max_steps=3, bf16=model.device.type != "cpu")).train()
    shown = capsys.readouterr().err
    assert shown.count("kernelgraft summary") == 1 and "replayed 67% of 3 steps" in shown
    assert "fused_loss fell back in 3 calls: its head has a hook. Remedy: remove the hook." in shown
    assert state_of(model).recordings is None


LOOP = """
import torch, transformers, kernelgraft
kernelgraft.apply_kernels()
def train():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=9, **sizes)
    model, mask = transformers.LlamaForCausalLM(config), torch.tensor([[1] * 8, [1] * 2 + [0] * 6])
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(mask, mask, labels=mask.masked_fill(mask == 0, -100)).loss.backward()
        optimizer.step()
train()
"""


def test_a_script_without_trainer_shows_it_when_it_ends():
    result = subprocess.run([sys.executable, "-c", LOOP], capture_output=True, text=True, check=True)
    assert result.stderr.count("kernelgraft summary for LlamaForCausalLM: dropped 100% of the padding") == 1
