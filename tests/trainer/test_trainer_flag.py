import logging
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from support import ON_GPU, launches
from support.models import LLAMA, NEMOTRON, VOCABULARY
from support.training import arguments, make_trainer
from transformers import HfArgumentParser

import kernelgraft


def training_launches(trainer):
    with launches() as launched:
        trainer.train()
    return launched


def test_the_flag_patches_and_the_report_is_shown_once(tmp_path, capsys):
    NEMOTRON.assert_kernels_ran(training_launches(make_trainer(NEMOTRON.build(), arguments(tmp_path))))
    assert capsys.readouterr().err.count("kernelgraft on NemotronForCausalLM") == 1


def test_the_report_goes_to_logging_where_that_is_set_up(tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "kernelgraft"):
        make_trainer(LLAMA.build(), arguments(tmp_path))
    assert "LlamaMLP x2 -> swiglu" in caplog.text
    assert "kernelgraft" not in capsys.readouterr().err


def test_without_the_flag_nothing_is_patched(tmp_path):
    assert not training_launches(make_trainer(LLAMA.build(), arguments(tmp_path, use_kernelgraft=False)))


def test_model_init_under_bf16(tmp_path):
    trainer = make_trainer(None, arguments(tmp_path, bf16=True), model_init=lambda: LLAMA.build())
    LLAMA.assert_kernels_ran(training_launches(trainer))


def test_mixed_precision_wraps_the_forward_without_hiding_it(tmp_path):
    trainer = make_trainer(LLAMA.build(), arguments(tmp_path, bf16=True))
    assert training_launches(trainer)["cross_entropy"] == 1
    assert "forward" in vars(trainer.model)
    assert not kernelgraft.report(trainer.model).left


def test_the_command_line(tmp_path):
    words = ["--output_dir", str(tmp_path), "--use_kernelgraft", "--kernelgraft_config", '{"rope": false}']
    (args,) = HfArgumentParser(kernelgraft.TrainingArguments).parse_args_into_dataclasses(words)
    trainer = make_trainer(LLAMA.build(), args)
    assert [entry.switch for entry in kernelgraft.report(trainer.model).left] == ["rope"]


def test_the_mixin(tmp_path):
    @dataclass
    class Arguments(kernelgraft.KernelgraftArguments, transformers.Seq2SeqTrainingArguments):
        pass

    args = Arguments(str(tmp_path), use_kernelgraft=True, generation_num_beams=2, use_cpu=not ON_GPU)
    assert kernelgraft.report(make_trainer(LLAMA.build(), args).model).swapped


def test_unpickled_arguments_keep_the_flag(tmp_path):
    args = pickle.loads(pickle.dumps(arguments(tmp_path)))
    assert kernelgraft.report(make_trainer(LLAMA.build(), args).model).swapped


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"swiglu": False}, "unknown switch 'swiglu'"),
        ("{rope", "not valid JSON"),
        ("[1]", "dict of switches"),
    ],
)
def test_a_bad_config_fails_when_the_arguments_are_made(config, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        arguments(tmp_path, kernelgraft_config=config)


def test_a_trainer_that_cannot_be_built_leaves_the_model_alone(tmp_path):
    model = LLAMA.build()
    with pytest.raises(TypeError, match="data_collator"):
        transformers.Trainer(model, arguments(tmp_path), data_collator=BrokenCollator())
    assert not kernelgraft.report(model).swapped


class BrokenCollator:
    def collate_batch(self):
        pass


def test_loss_only_evaluation_makes_no_logits(tmp_path):
    expected = make_trainer(LLAMA.build(), arguments(tmp_path, use_kernelgraft=False)).evaluate()
    with launches() as launched:
        found = make_trainer(LLAMA.build(), arguments(tmp_path)).evaluate()
    assert launched["cross_entropy"] == 1
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=4 * torch.finfo(torch.float32).eps)


def test_compute_metrics_gets_real_logits(tmp_path):
    seen = []
    trainer = make_trainer(LLAMA.build(), arguments(tmp_path), compute_metrics=lambda p: seen.append(p) or {})
    trainer.evaluate()
    assert isinstance(seen[0].predictions, np.ndarray)
    assert seen[0].predictions.shape[-1] == VOCABULARY


def test_the_report_is_shown_again_if_something_has_changed_by_the_first_step(tmp_path, capsys):
    trainer = make_trainer(model := LLAMA.build(num_hidden_layers=1), arguments(tmp_path))
    assert "left alone" not in capsys.readouterr().err
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    trainer.train()
    assert "LlamaAttention x1 left alone" in capsys.readouterr().err


def test_the_trainers_callbacks_can_be_pickled(tmp_path):
    callbacks = make_trainer(LLAMA.build(num_hidden_layers=1), arguments(tmp_path)).callback_handler.callbacks
    assert b"kernelgraft" not in pickle.dumps(callbacks)
