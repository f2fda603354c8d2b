"""`apply_kernels()` with no model: which models it reaches, when, and what it says."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from support import DEVICE, ON_GPU, besides_attention, launches
from support.models import LLAMA, NEMOTRON, QWEN3_5, with_lora
from support.steps import a_batch, assert_same_step
from support.training import logged_losses, make_trainer
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM, PreTrainedConfig, PreTrainedModel, Trainer

from kernelgraft import apply_kernels, apply_kernels_to_llama, report
from kernelgraft.graft.classes import swaps_of
from kernelgraft.patching import announce, future
from kernelgraft.trainer import loss_filter, walks


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(announce, "_waiting", [])
    monkeypatch.setattr(announce, "_shown", set())


class Probe(PreTrainedModel):
    """Nothing in it has a kernel."""

    config_class = PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(131, 1)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"loss": self.table(input_ids).square().mean()}


def swaps(model):
    return {path: swaps_of(module) for path, module in model.named_modules() if swaps_of(module)}


def switched_off(model):
    return {entry.switch for entry in report(model).left if entry.code == "switched_off"}


def train_a_step(model):
    model.train()(**a_batch())["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def stock_arguments(folder):
    return transformers.TrainingArguments(
        str(folder), max_steps=1, per_device_train_batch_size=2, logging_steps=1, save_strategy="no",
        report_to="none", disable_tqdm=True, use_cpu=not ON_GPU,
    )  # fmt: skip


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON, QWEN3_5], ids=repr)
def test_a_new_model_is_patched_once_and_as_by_the_call(row, monkeypatch):
    patched, patch_model = [], future.patch_model
    monkeypatch.setattr(future, "patch_model", lambda *given: patched.append(given[0]) or patch_model(*given))
    with apply_kernels(rope=False) as patch:
        assert "every Transformers model built from now on" in str(patch)
        model = row.build()
    by_the_call = row.build()
    assert not swaps(by_the_call)
    apply_kernels(by_the_call, rope=False)
    assert swaps(model) == swaps(by_the_call)
    assert patched == [model]


def test_from_pretrained_then_peft_trains_as_unpatched(tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    with apply_kernels(strict=True):
        model, _ = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        model = with_lora(model.to(DEVICE)).train()
    with launches() as launched:
        assert_same_step(model)
    LLAMA.assert_kernels_ran(launched)
    assert "lora" in {entry.switch for entry in report(model).swapped}


def test_a_loaded_model_is_patched_only_once_it_is_final(tmp_path, monkeypatch):
    LLAMA.build().save_pretrained(tmp_path)
    devices = []
    monkeypatch.setattr(future, "patch_model", lambda model, *_: devices.append(model.device.type))
    with apply_kernels():
        LlamaForCausalLM.from_pretrained(tmp_path)
    assert devices == ["cpu"]


@pytest.mark.parametrize("empty", [init_empty_weights, lambda: torch.device("meta")])
def test_a_model_without_weights_runs_on_the_kernels_once_it_has_them(empty):
    source = LLAMA.build()
    with apply_kernels(strict=True), empty():
        model = AutoModelForCausalLM.from_config(LLAMA.make_config())
    model.load_state_dict(source.state_dict(), assign=True)
    model.model.rotary_emb = source.model.rotary_emb
    with launches() as launched:
        model(**a_batch())
    assert besides_attention(launched) == LLAMA.forward


def test_a_class_that_the_script_defines_later_is_patched_whole():
    with apply_kernels():

        class Scorer(PreTrainedModel):
            def __init__(self, config):
                super().__init__(config)
                self.post_init()
                self.backbone = LlamaForCausalLM(LLAMA.make_config())

        assert "backbone.model.norm" in swaps(Scorer(PreTrainedConfig()))
        assert list(inspect.signature(Scorer.__init__).parameters) == ["self", "config"]


def test_remote_code_is_patched_as_it_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    LLAMA.build(auto_map={"AutoModelForCausalLM": "mine.Mine"}).save_pretrained(tmp_path)
    (tmp_path / "mine.py").write_text("import transformers\nclass Mine(transformers.LlamaForCausalLM): pass")
    # Loading it registers the class for every Llama.
    monkeypatch.setattr(AutoModelForCausalLM._model_mapping, "_extra_content", {})
    with apply_kernels():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "Mine" and "model.norm" in swaps(model)


def test_a_model_that_fails_to_build_does_not_hide_the_next():
    with apply_kernels():
        with pytest.raises(TypeError, match="should be an instance"):
            LlamaForCausalLM("no config")
        assert swaps(LLAMA.build())


def test_a_model_built_in_another_thread_meanwhile_is_no_part_of_this_one():
    built = []

    class Slow(Probe):
        def __init__(self, config):
            super().__init__(config)
            thread = threading.Thread(target=lambda: built.append(LLAMA.build()))
            thread.start()
            thread.join()

    with apply_kernels():
        Slow(PreTrainedConfig())
    assert swaps(built[0])


def test_an_undo_leaves_the_classes_as_they_were():
    classes = PreTrainedModel, LlamaForCausalLM, transformers.LlamaForSequenceClassification
    names = "__init__", "from_pretrained"
    before = [vars(cls).get(name) for cls in classes for name in names]
    with apply_kernels():
        with apply_kernels(norm=False):
            assert switched_off(LLAMA.build()) == {"norm"}
        assert swaps(LLAMA.build(transformers.AutoModelForSequenceClassification))
    assert [vars(cls).get(name) for cls in classes for name in names] == before
    assert not swaps(pickle.loads(pickle.dumps(copy.deepcopy(LLAMA.build()))))


def test_a_named_call_reaches_a_subclass_and_a_part_and_says_nothing(capsys):
    class Mine(LlamaForCausalLM):
        pass

    class Around(Probe):
        def __init__(self, config):
            super().__init__(config)
            self.part = transformers.LlamaForSequenceClassification(LLAMA.make_config())

    with apply_kernels_to_llama():
        assert "part.model.norm" in swaps(Around(PreTrainedConfig()))
        train_a_step(model := Mine(LLAMA.make_config()).to(DEVICE))
    assert "" in swaps(model)
    assert "kernelgraft" not in capsys.readouterr().err


def test_the_scripts_own_calls_win(tmp_path):
    with apply_kernels(norm=False):
        with apply_kernels_to_llama(rope=False):
            by_family, other = LLAMA.build(), NEMOTRON.build()
        by_call, undone = LLAMA.build(), LLAMA.build()
        apply_kernels(by_call, activation=False)
        apply_kernels(undone).undo()
        for model in (by_family, by_call, undone):
            make_trainer(model, stock_arguments(tmp_path))
    assert [switched_off(model) for model in (by_family, other, by_call)] == [
        {"rope"},
        {"norm"},
        {"activation"},
    ]
    assert not swaps(undone)


def test_the_report_waits_for_the_first_step_and_is_of_the_model_that_learns(capsys):
    with apply_kernels():
        model, _reference = with_lora(LLAMA.build(num_hidden_layers=1)), NEMOTRON.build().eval()
        assert "kernelgraft" not in capsys.readouterr().err
        train_a_step(model)
        train_a_step(model)
        train_a_step(with_lora(LLAMA.build(num_hidden_layers=1)))
    said = capsys.readouterr().err
    assert said.count("kernelgraft on") == 1
    assert "kernelgraft on LlamaForCausalLM" in said and "-> fused LoRA" in said


def test_another_rank_says_nothing(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with apply_kernels():
        train_a_step(model := LLAMA.build(num_hidden_layers=1))
    assert swaps(model)
    assert "kernelgraft" not in capsys.readouterr().err


@pytest.fixture
def spared(monkeypatch):
    """The parts of the flag that acted, besides the kernels."""
    seen, epoch, filtered = set(), walks._CachedWalks, loss_filter._filtered
    monkeypatch.setattr(walks, "_CachedWalks", lambda *given: seen.add("walks") or epoch(*given))
    monkeypatch.setattr(loss_filter, "_filtered", lambda *given: seen.add("filter") or filtered(*given))
    return seen


@pytest.mark.parametrize("built", ["before", "after", "by model_init"])
def test_trainer_gets_what_the_flag_gives(built, spared, tmp_path, capsys):
    args, earlier = stock_arguments(tmp_path), LLAMA.build(num_hidden_layers=1)
    with apply_kernels(), launches() as launched:
        if built == "by model_init":
            trainer = make_trainer(None, args, model_init=lambda: LLAMA.build(num_hidden_layers=1))
        else:
            trainer = make_trainer(earlier if built == "before" else LLAMA.build(num_hidden_layers=1), args)
        trainer.train()
    LLAMA.assert_kernels_ran(launched)
    assert spared == {"walks", "filter"}
    assert capsys.readouterr().err.count("kernelgraft on") == 1
    assert b"kernelgraft" not in pickle.dumps(args).replace(str(tmp_path).encode(), b"")
    with launches() as launched:
        trainer.evaluate()
    assert launched["cross_entropy"] == 1


def test_a_trainer_without_arguments_is_reached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = LLAMA.build(num_hidden_layers=1)
    with apply_kernels():
        assert swaps(Trainer(model).model)


def test_a_model_that_we_cannot_help_trains_as_without_us(spared, tmp_path, capsys):
    def losses():
        torch.manual_seed(0)
        trainer = make_trainer(Probe(PreTrainedConfig()), stock_arguments(tmp_path))
        trainer.train()
        return logged_losses(trainer)

    with apply_kernels(strict=True):
        found = losses()
    assert found == losses()
    assert not spared
    assert capsys.readouterr().err.count("kernelgraft on Probe: left alone") == 1


def test_a_wrong_switch_turns_nothing_on():
    with pytest.raises(TypeError, match="unknown switch"):
        apply_kernels(rms_norm=False)
    assert not swaps(LLAMA.build())
