"""TRL's trainers with the flag. They bring a chunked loss of their own, and every other kernel is ours."""

import dataclasses
import importlib
import importlib.util

import peft
import pytest
import tokenizers
import torch
import transformers
from support import launches
from support.documents import with_separate_documents
from support.graphs import dropped
from support.models import LLAMA, PAD, VOCABULARY
from support.runs import LOSS_KERNELS, Version, assert_same_runs, llama_first, outcome_of, slow_leads
from support.steps import a_batch, records
from support.training import arguments

import kernelgraft

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is not installed")


def a_tokenizer():
    """A character per token, as in `records`."""
    names = {chr(code): code for code in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=chr(1), eos_token=chr(2), pad_token=chr(PAD)
    )


def texts(count):
    return [bytes(record["input_ids"]).decode() for record in records(count)]


def trl_trainer(kind, version, model, rows, folder, settings=None, **more):
    # Here and not at the top, so that collecting the other tests does not wait for them.
    import datasets
    import trl

    bases = kernelgraft.KernelgraftArguments, getattr(trl, f"{kind}Config")
    config = dataclasses.make_dataclass("Config", [], bases=bases)
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments(folder, kind=config, **version.settings(**settings or {})),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=a_tokenizer(),
        **more,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(trainer, *metrics):
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return outcome_of(trainer) | {name: torch.tensor([entry[name] for entry in steps]) for name in metrics}


SFT_METRICS = ("entropy", "mean_token_accuracy", "num_tokens")


@llama_first
def test_sft_and_its_metrics(row, tmp_path):
    def run(version):
        trainer = trl_trainer(
            "SFT", version, version.build(row), records(8), tmp_path, {"checkpointing": True}
        )
        return trained(trainer, *SFT_METRICS)

    assert_same_runs(row, run, without=LOSS_KERNELS)


@pytest.mark.parametrize("own_loss", [False, True])
def test_the_padding_is_dropped_for_trls_loss_and_not_for_a_users(own_loss, tmp_path):
    version = Version(patched=True)
    model, settings = version.build(LLAMA), {"per_device_train_batch_size": 8, "max_steps": 1}
    trainer = trl_trainer("SFT", version, model, records(8), tmp_path, settings)
    if own_loss:
        trainer.compute_loss = lambda model, batch, **_: model(
            batch["input_ids"], batch["attention_mask"]
        ).logits.mean()
    trainer.train()
    assert bool(dropped(model)) != own_loss


@slow_leads
def test_sft_in_bfloat16_with_lora(row, tmp_path):
    def run(version):
        model = version.build(row)
        lora = peft.LoraConfig(
            r=4, target_modules=["o_proj", "o_b_proj", "in_proj_qkvz", "q_proj", "q_a_proj"]
        )
        lora.modules_to_save, lora.init_lora_weights = ["embed_tokens"], False
        torch.manual_seed(1)
        return trained(trl_trainer("SFT", version, model, records(8), tmp_path, peft_config=lora), "entropy")

    assert_same_runs(row, run, torch.bfloat16, without=LOSS_KERNELS)


@slow_leads
@pytest.mark.parametrize(
    "settings",
    [{"packing": True, "max_length": 64}, {"padding_free": True, "max_length": None}],
    ids=["packing", "padding-free"],
)
def test_sft_on_packed_documents(row, settings, tmp_path):
    def run(version):
        model = version.build(row) if version.patched else with_separate_documents(version.build(row))
        trainer = trl_trainer("SFT", version, model, records(16), tmp_path, settings)
        assert (next(iter(trainer.get_train_dataloader()))["position_ids"][:, 1:] == 0).any()
        return trained(trainer, *SFT_METRICS)

    assert_same_runs(row, run, without=LOSS_KERNELS)


@slow_leads
def test_sft_with_selective_checkpointing(row, tmp_path):
    def run(version):
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}
        settings["checkpointing"] = True
        return trained(trl_trainer("SFT", version, version.build(row), records(8), tmp_path, settings))

    assert_same_runs(row, run, without=LOSS_KERNELS)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_the_report_says_once_that_the_loss_is_trls(precision, tmp_path, capsys):
    version = Version(patched=True, precision=precision)
    trainer = trl_trainer("SFT", version, version.build(LLAMA), records(8), tmp_path, {"max_steps": 1})
    trainer.train()
    trainer.train()
    shown = capsys.readouterr().err
    assert shown.count("kernelgraft on LlamaForCausalLM") == shown.count("TRL computes the loss") == 1
    assert [entry.switch for entry in kernelgraft.report(trainer.model).left] == ["fused_loss"]
    # Calls from outside TRL still reach ours.
    with launches() as launched:
        trainer.model.train()(**a_batch())
        kernelgraft.token_logprobs(trainer.model, a_batch())
    assert launched["cross_entropy"] == 2


def saved(version, row, folder):
    """TRL loads the reference model from where the model came."""
    version.build(row).save_pretrained(folder / str(version))
    return str(folder / str(version))


@slow_leads
def test_dpo(row, tmp_path):
    pairs = zip(texts(8)[:4], texts(8)[4:], strict=True)
    rows = [{"prompt": good[:5], "chosen": good[5:], "rejected": bad} for good, bad in pairs]

    def run(version):
        trainer = trl_trainer("DPO", version, saved(version, row, tmp_path), rows, tmp_path)
        outcome = trained(trainer, "logps/chosen", "logps/rejected")
        assert bool(kernelgraft.report(trainer.ref_model).swapped) == version.patched
        return outcome

    assert_same_runs(row, run, without=LOSS_KERNELS)


@slow_leads
def test_grpo(row, tmp_path):
    rows = [{"prompt": text[: 4 + index]} for index, text in enumerate(texts(4))]
    settings = {
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "max_completion_length": 3,
        "beta": 0.1,
    }

    def reward(completion_ids, **_):
        return [sum(tokens) / VOCABULARY for tokens in completion_ids]

    def run(version):
        model = saved(version, row, tmp_path)
        trainer = trl_trainer("GRPO", version, model, rows, tmp_path, settings, reward_funcs=reward)
        outcome = trained(trainer, "reward", "entropy")
        # The advantages of a group cancel, which leaves a loss of mere rounding.
        del outcome["losses"]
        return outcome

    assert_same_runs(row, run, without=LOSS_KERNELS)
