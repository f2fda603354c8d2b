"""TRL's trainers with the flag. Our head takes the place of theirs, and they get the whole step."""

import dataclasses
import importlib
import importlib.util
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers
from support import ON_GPU, launches
from support.documents import with_separate_documents
from support.graphs import decoded, decoder_of, dropped, replayed, report_on, with_graphs  # noqa: F401
from support.models import LLAMA, PAD, VOCABULARY
from support.runs import Version, assert_same_runs, llama_first, outcome_of, slow_leads
from support.steps import a_batch, records
from support.training import arguments

import kernelgraft
from kernelgraft.kernels.ops.loss import autograd
from kernelgraft.step.state import TRAINING, state_of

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


def preferences(count):
    pairs = zip(texts(2 * count)[:count], texts(2 * count)[count:], strict=True)
    return [{"prompt": good[:5], "chosen": good[5:], "rejected": bad} for good, bad in pairs]


def prompts(count):
    return [{"prompt": text[: 4 + index % 9]} for index, text in enumerate(texts(count))]


def reward(completion_ids, **_):
    return [sum(tokens) / VOCABULARY for tokens in completion_ids]


GRPO = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 3, "beta": 0.1}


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

    assert_same_runs(row, run)


def experimental_trainer(kind, version, model, rows, folder, settings, **more):
    import datasets

    module = importlib.import_module(f"trl.experimental.{kind.lower()}")
    bases = kernelgraft.KernelgraftArguments, getattr(module, f"{kind}Config")
    config, tokenizer = dataclasses.make_dataclass("Config", [], bases=bases), a_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return getattr(module, f"{kind}Trainer")(
        model=model,
        args=arguments(folder, kind=config, **version.settings(**settings)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **more,
    )


def uneven_pairs():
    """One row in each batch is several times as long as the others."""
    rows = preferences(16)
    return [
        row | {"rejected": row["rejected"] * 4} if index % 4 == 0 else row for index, row in enumerate(rows)
    ]


def orpo(version, folder, **settings):
    model, settings = version.build(LLAMA), {"remove_unused_columns": False, **settings}
    return experimental_trainer("ORPO", version, model, uneven_pairs(), folder, settings)


def gkd(version, folder, **settings):
    turns = [
        zip(("user", "assistant"), (row["prompt"], row["rejected"]), strict=True) for row in uneven_pairs()
    ]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    teacher, settings = version.build(LLAMA, initializer_range=0.2), {"lmbda": 0.0, **settings}
    return experimental_trainer(
        "GKD", version, version.build(LLAMA), rows, folder, settings, teacher_model=teacher
    )


def reward_model(version, folder, **settings):
    model = version.build(LLAMA, auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    return trl_trainer("Reward", version, model, uneven_pairs(), folder, settings)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("job", "metrics"), [(orpo, ("logits/chosen", "logits/rejected")), (gkd, ()), (reward_model, ())]
)
def test_a_trainer_with_a_loss_of_its_own(job, metrics, tmp_path, with_graphs):  # noqa: F811
    """ORPO logs the mean of all its logits, so each of its steps adds a padded forward pass."""
    settings = {"max_steps": 4, "per_device_train_batch_size": 16}
    trainers = [
        job(Version(patched, precision=with_graphs or torch.float32), tmp_path, **settings)
        for patched in (False, True)
    ]
    expected, actual = (trained(trainer, *metrics) for trainer in trainers)
    summary = kernelgraft.report(trainers[1].model).summary
    # GKD pads its prompts on the left, where a row keeps the position from which its first token is scored.
    assert (
        f"dropped {99 if job is gkd else 100}% of the padding" in summary
        and "replayed 75% of 4 steps" in summary
    )
    for name, want in expected.items():
        assert (actual[name] - want).norm() <= torch.finfo(
            with_graphs or torch.float32
        ).eps ** 0.5 * want.norm(), name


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

    assert_same_runs(row, run, torch.bfloat16)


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

    assert_same_runs(row, run)


@slow_leads
def test_sft_with_selective_checkpointing(row, tmp_path):
    def run(version):
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}
        settings["checkpointing"] = True
        return trained(trl_trainer("SFT", version, version.build(row), records(8), tmp_path, settings))

    assert_same_runs(row, run)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lora", [False, True])
def test_sft_with_its_activation_offloading(lora, precision, checkpointing, tmp_path):
    def run(version):
        settings = {"activation_offloading": True, "checkpointing": checkpointing, "max_steps": 4}
        model = version.build(LLAMA, shallow=False, lora=lora)
        return trained(trl_trainer("SFT", version, model, records(8), tmp_path, settings))

    # It hooks the head.
    assert_same_runs(LLAMA, run, precision, without=("cross_entropy",))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_the_report_says_once_that_the_head_is_ours(precision, tmp_path, capsys):
    version = Version(patched=True, precision=precision)
    trainer = trl_trainer("SFT", version, version.build(LLAMA), records(8), tmp_path, {"max_steps": 1})
    trainer.train()
    trainer.train()
    shown = capsys.readouterr().err
    assert shown.count("kernelgraft on LlamaForCausalLM") == shown.count("in the place of TRL's") == 1
    assert not kernelgraft.report(trainer.model).left
    # Calls from outside TRL still reach ours.
    with launches() as launched:
        trainer.model.train()(**a_batch())
        kernelgraft.token_logprobs(trainer.model, a_batch())
    assert launched["cross_entropy"] == 2


DPO_METRICS = ("logps/chosen", "logps/rejected", "logits/chosen", "entropy", "mean_token_accuracy")


def saved(version, row, folder):
    """TRL loads the reference model from where the model came."""
    version.build(row).save_pretrained(folder / str(version))
    return str(folder / str(version))


@llama_first
def test_dpo(row, tmp_path):
    rows = preferences(4)

    def run(version):
        trainer = trl_trainer("DPO", version, saved(version, row, tmp_path), rows, tmp_path)
        outcome = trained(trainer, *DPO_METRICS)
        assert bool(kernelgraft.report(trainer.ref_model).swapped) == version.patched
        return outcome

    assert_same_runs(row, run)


@slow_leads
def test_grpo(row, tmp_path):
    rows, settings = prompts(4), GRPO | {"temperature": 0.7}

    def run(version):
        model = saved(version, row, tmp_path)
        trainer = trl_trainer("GRPO", version, model, rows, tmp_path, settings, reward_funcs=reward)
        outcome = trained(trainer, "reward", "entropy")
        # The advantages of a group cancel, which leaves a loss of mere rounding.
        del outcome["losses"]
        return outcome

    assert_same_runs(row, run)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["KTO", "RLOO", "Distillation"])
def test_its_other_trainers(kind, tmp_path):
    def run(version):
        rows, settings, more = prompts(8), {"max_completion_length": 3}, {}
        if kind == "KTO":
            pairs, settings = enumerate(preferences(8)), {}
            rows = [
                {"prompt": x["prompt"], "completion": x["rejected"], "label": i % 2 > 0} for i, x in pairs
            ]
        elif kind == "RLOO":
            settings, more = GRPO, {"reward_funcs": reward}
        else:
            more = {"teacher_model": Version().build(LLAMA, initializer_range=0.2)}
        outcome = trained(
            trl_trainer(kind, version, saved(version, LLAMA, tmp_path), rows, tmp_path, settings, **more)
        )
        if kind == "RLOO":
            # As in GRPO.
            del outcome["losses"]
        return outcome

    # Distillation compares whole distributions, by code of its own.
    assert_same_runs(LLAMA, run, without=("cross_entropy",) * (kind == "Distillation"))


def a_job(kind, version, folder, lora=False, **settings):
    rows = {"SFT": records, "DPO": preferences, "GRPO": prompts}[kind](32)
    more = {"reward_funcs": reward} if kind == "GRPO" else {}
    if lora:
        more["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    settings = (GRPO if kind == "GRPO" else {"per_device_train_batch_size": 4}) | settings
    model = saved(version, LLAMA, folder)
    torch.manual_seed(1)
    return trl_trainer(kind, version, model, rows, folder, settings, **more)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_the_padding_is_dropped_and_the_layers_are_replayed(kind, lora, tmp_path, with_graphs):  # noqa: F811
    """DPO and GRPO turn checkpointing off and on again for the reference, and GRPO generates at each step."""
    settings = {"checkpointing": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 4}
    if kind == "GRPO":
        settings |= {"max_completion_length": 10, "generation_kwargs": {"min_new_tokens": 10}}
    version = Version(patched=True, precision=with_graphs or torch.float32)
    trainers = [
        a_job(kind, version, tmp_path, lora, kernelgraft_config={"cuda_graphs": graphs}, **settings)
        for graphs in (True, False)
    ]
    outcomes = []
    for trainer in trainers:
        transformers.set_seed(0)
        outcomes.append(trained(trainer, "entropy"))
    assert dropped(trainers[0].model) == dropped(trainers[1].model) > 0
    # Only the model's first pass is not.
    histories = [state_of(decoder_of(trainer.model)).history(TRAINING) for trainer in trainers]
    assert [(history.calls, history.replayed) for history in histories] == [(8, 7), (8, 0)]
    # With adapters the model is its own reference, in passes without gradients.
    assert (replayed(trainers[0].model) > 7) == (lora and kind != "SFT")
    assert not replayed(trainers[1].model)
    # One step is watched, and the graph then lasts, through the optimizer's steps and TRL's switching.
    assert decoded(trainers[0].model) == ((18, 17) if kind == "GRPO" else (0, 0)), report_on(
        trainers[0].model, "generate"
    )
    if not ON_GPU:
        torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(
    ("kind", "lora", "settings", "again"),
    [
        ("SFT", False, {}, 0),
        ("SFT", True, {}, 0),
        ("DPO", True, {}, 0),
        # Their tokens weigh differently, which shows in the first backward pass.
        ("SFT", False, {"loss_type": "dft"}, 2),
        ("DPO", False, {}, 2),
    ],
)
def test_the_logits_are_made_once_where_that_can_be(kind, lora, settings, again, tmp_path):
    passes, fill = [], autograd.linear_cross_entropy_chunks

    def counting(inputs, options, scores, *others):
        passes.append("forward" if scores.loss is not None else "backward")
        fill(inputs, options, scores, *others)

    def run(version):
        return trained(a_job(kind, version, tmp_path, lora, **settings), "entropy", "mean_token_accuracy")

    with mock.patch.object(autograd, "linear_cross_entropy_chunks", counting):
        assert_same_runs(LLAMA, run)
    assert "forward" in passes
    assert passes.count("backward") == again


def test_only_the_unpadded_vocabulary_is_scored(tmp_path):
    def run(version):
        model = version.build(LLAMA, vocab_size=VOCABULARY + 29)
        model.config.unpadded_vocab_size = VOCABULARY
        return trained(trl_trainer("SFT", version, model, records(8), tmp_path), *SFT_METRICS)

    assert_same_runs(LLAMA, run)


def left_to_trl(trainer):
    with launches() as launched:
        trainer.train()
    assert launched and "cross_entropy" not in launched
    (entry,) = [entry for entry in kernelgraft.report(trainer.model).left if entry.switch == "fused_loss"]
    return entry


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("SFT", {"kernelgraft_config": {"fused_loss": False}}, "switched off"),
        ("DPO", {"use_weighting": True}, "asks for log_sum_sq_probs"),
        ("GRPO", {"cast_lm_head_to_fp32": True}, "its head's forward has been replaced"),
    ],
)
def test_trls_head_stays_and_the_report_says_why(kind, settings, reason, tmp_path):
    trainer = a_job(kind, Version(patched=True), tmp_path, max_steps=1, **settings)
    assert reason in left_to_trl(trainer).reason


def test_on_a_device_without_kernels_the_remedy_does_not_blame_trls_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgraft.swaps.loss.trl_head.has_kernels", lambda device: False)
    assert left_to_trl(a_job("SFT", Version(patched=True), tmp_path, max_steps=1)).code == "hardware"


def test_trls_head_stays_where_zero_3_gathers_the_weight(tmp_path):
    def gather(*_):
        pass

    gather.__module__ = "deepspeed.runtime.zero.parameter_offload"
    trainer = a_job("SFT", Version(patched=True), tmp_path, max_steps=1)
    trainer.model.lm_head.register_forward_pre_hook(gather)
    assert left_to_trl(trainer).code == "sharded"


def test_a_call_with_a_samplers_support_is_trls_and_counted(tmp_path):
    trainer, batch = a_job("SFT", Version(patched=True), tmp_path, max_steps=1), a_batch()
    trainer.train()
    output = trainer.model(**batch, support_ids=batch["input_ids"][..., None], fused_lm_head=True)
    # Each token is the only one that could be drawn.
    assert not output.log_probs.any()
    assert "1 calls fell back: TRL computes the loss" in str(kernelgraft.report(trainer.model))


def test_a_head_of_another_formula_stays(tmp_path):
    from trl.trainer import utils

    stock = utils._ChunkedLogProbFunction

    class Other(stock):
        @classmethod
        def apply(cls, hidden, *others):
            return stock.apply(2 * hidden, *others)

    with mock.patch.object(utils, "_ChunkedLogProbFunction", Other):
        assert (
            "another formula"
            in left_to_trl(a_job("SFT", Version(patched=True), tmp_path, max_steps=1)).reason
        )


def test_an_undone_patch_gives_trl_its_head_back(tmp_path):
    trainer = a_job("SFT", Version(patched=True), tmp_path, max_steps=1)
    trainer.train()
    ours = trainer.model(**a_batch(), fused_lm_head=True)
    kernelgraft.apply_kernels(trainer.model).undo()
    with launches() as launched:
        theirs = trainer.model(**a_batch(), fused_lm_head=True)
    assert not launched
    torch.testing.assert_close(dict(ours), dict(theirs))


def test_a_batch_without_a_label_gives_zero_gradients(tmp_path):
    trainer = a_job("SFT", Version(patched=True), tmp_path, max_steps=1)
    trainer.train()
    batch = a_batch()
    loss = trainer.model(
        **batch | {"labels": torch.full_like(batch["labels"], -100)}, fused_lm_head=True
    ).loss
    loss.backward()
    assert loss == 0 and not trainer.model.lm_head.weight.grad.any()


def test_a_teacher_is_patched(tmp_path):
    def run(version):
        teacher = version.build(LLAMA, initializer_range=0.2)
        settings = {"max_completion_length": 3}
        trainer = trl_trainer(
            "Distillation",
            version,
            version.build(LLAMA),
            prompts(4),
            tmp_path,
            settings,
            teacher_model=teacher,
        )
        outcome = trained(trainer, "entropy")
        assert bool(kernelgraft.report(teacher).swapped) == version.patched
        return outcome

    assert_same_runs(LLAMA, run, without=("cross_entropy",))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "KTO", "RLOO", "Reward", "Distillation"])
def test_our_own_arguments_name_the_mixin(kind, tmp_path):
    import datasets
    import trl

    given = {"train_dataset": datasets.Dataset.from_list(records(2)), "processing_class": a_tokenizer()}
    given |= {"reward_funcs": reward} if kind in ("GRPO", "RLOO") else {}
    given |= {"teacher_model": LLAMA.build()} if kind == "Distillation" else {}
    with pytest.raises((TypeError, AttributeError), match=rf"KernelgraftArguments, {kind}Config\)"):
        getattr(trl, f"{kind}Trainer")(LLAMA.build(), args=arguments(tmp_path), **given)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_verify_on_the_first_batch(kind, tmp_path, capsys):
    version = Version(patched=True)
    rows = {"SFT": records, "DPO": preferences, "GRPO": prompts}[kind](8)
    settings = {"kernelgraft_config": {"verify": True}, "max_steps": 1} | (GRPO if kind == "GRPO" else {})
    more = {"reward_funcs": reward} if kind == "GRPO" else {}
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    trainer = trl_trainer(
        kind, version, version.build(LLAMA), rows, tmp_path, settings, peft_config=lora, **more
    )
    trainer.train()
    text = capsys.readouterr().err
    assert "verified the first batch. match" in text and "did not run" not in text, text
