"""The stock Trainer's features, with the flag and without."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE
from support.models import LLAMA
from support.runs import (
    Version,
    assert_same_runs,
    gradients_of,
    has_experts,
    llama_first,
    outcome_of,
    skipped_if_unpatched_fails,
    slow_leads,
)
from support.steps import collate, records
from support.training import make_trainer

from kernelgraft.step.memory.footprint import Allocations


def trained(trainer, **options):
    trainer.train(**options)
    return outcome_of(trainer)


@slow_leads
def test_compute_metrics(row, tmp_path):
    def run(version):
        seen = []

        def metrics(prediction):
            seen.append(prediction)
            return {}

        trainer = make_trainer(version.build(row), version.arguments(tmp_path), compute_metrics=metrics)
        loss = trainer.evaluate()["eval_loss"]
        logits = seen[0].predictions
        logits = torch.from_numpy(logits[0] if isinstance(logits, tuple) else logits)
        return {"loss": torch.tensor(loss), "logits": logits}

    assert_same_runs(row, run, backward=False)


@slow_leads
def test_loss_only_evaluation(row, tmp_path):
    def run(version):
        trainer = make_trainer(version.build(row), version.arguments(tmp_path))
        return {"losses": torch.tensor([trainer.evaluate([record])["eval_loss"] for record in records(4)])}

    assert_same_runs(row, run, backward=False)


@pytest.mark.slow
def test_loss_only_evaluation_holds_no_full_logits(tmp_path):
    rows, vocabulary = records(160), 1024
    full = collate(rows)["labels"].numel() * vocabulary * 4
    largest = {}
    for patched in (False, True):
        version = Version(patched)
        args = version.arguments(tmp_path, per_device_eval_batch_size=len(rows))
        trainer = make_trainer(version.build(LLAMA, vocab_size=vocabulary), args)
        with Allocations() as made:
            trainer.evaluate(rows)
        largest[patched] = max(made.sizes.values())
    assert largest[False] >= full > 2 * largest[True]


class ReadsTheLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        real = inputs["attention_mask"].bool()
        loss = output.loss + 0.1 * output.logits[real].logsumexp(-1).square().mean()
        return (loss, output) if return_outputs else loss


@llama_first
@pytest.mark.parametrize(
    "precision", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_a_compute_loss_that_reads_the_logits(row, precision, tmp_path):
    def run(version):
        args = version.arguments(tmp_path)
        trainer = ReadsTheLogits(version.build(row), args, data_collator=collate, train_dataset=records(8))
        return trained(trainer) | {"evaluation": torch.tensor(trainer.evaluate(records(4))["eval_loss"])}

    assert_same_runs(row, run, precision)


def own_loss_function(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits / 2, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


@slow_leads
@pytest.mark.parametrize(
    ("settings", "more"),
    [({"label_smoothing_factor": 0.1}, {}), ({}, {"compute_loss_func": own_loss_function})],
    ids=["label-smoothing", "compute_loss_func"],
)
def test_a_loss_that_trainer_makes_from_the_logits(row, settings, more, tmp_path):
    def run(version):
        return trained(make_trainer(version.build(row), version.arguments(tmp_path, **settings), **more))

    assert_same_runs(row, run)


@slow_leads
def test_model_init(row, tmp_path):
    def run(version):
        return trained(make_trainer(None, version.arguments(tmp_path), model_init=lambda: version.build(row)))

    assert_same_runs(row, run)


@slow_leads
def test_resuming_continues_the_run(row, tmp_path):
    def run(version, resumes=False):
        args = version.arguments(tmp_path, save_strategy="steps", save_steps=1)
        straight = trained(make_trainer(version.build(row), args))
        if not (version.patched or resumes):
            return straight
        # Trainer itself does not load experts back, since it saves them under other names.
        checkpoint = f"{args.output_dir}/checkpoint-1"
        return trained(
            make_trainer(row.auto.from_pretrained(checkpoint), args), resume_from_checkpoint=checkpoint
        )

    if has_experts(row):
        with skipped_if_unpatched_fails(row, "resume"):
            run(Version(), resumes=True)
    assert_same_runs(row, run)


@slow_leads
def test_auto_find_batch_size(row, tmp_path):
    def run_out_of_memory(module, inputs):
        if inputs[0].shape[0] > 2:
            raise RuntimeError("CUDA out of memory.")

    def run(version):
        model = version.build(row)
        # Late in the forward pass, so that a step is abandoned halfway.
        model.model.norm.register_forward_pre_hook(run_out_of_memory)
        args = version.arguments(tmp_path, auto_find_batch_size=True, per_device_train_batch_size=3)
        trainer = make_trainer(model, args)
        outcome = trained(trainer)
        assert trainer.state.train_batch_size == 2
        return outcome

    assert_same_runs(row, run)


def unpadded(rows):
    """Padding makes the gradients of Transformers' own delta rule NaN in float16."""
    return {name: values[:, :12] for name, values in collate(rows).items()}


@slow_leads
def test_a_float16_step_with_a_loss_scale(row):
    def run(version):
        model = version.patch(version.build(row))
        scaler, optimizer = torch.amp.GradScaler(DEVICE, 2.0**10), torch.optim.SGD(model.parameters())
        with torch.autocast(DEVICE, torch.float16):
            loss = model(**{name: x.to(DEVICE) for name, x in unpadded(records(3)).items()}).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return {"loss": loss.detach(), **gradients_of(model)}

    assert_same_runs(row, run, torch.float16)


@pytest.mark.gpu
@slow_leads
def test_trainer_in_float16_backs_off_from_a_scale_that_overflows(row, tmp_path):
    def run(version):
        trainer = make_trainer(version.build(row), version.arguments(tmp_path, max_steps=3))
        trainer.data_collator = unpadded
        # The first step overflows and is skipped. The others run at a scale that is safe for any version.
        trainer.accelerator.scaler._init_scale = 2.0**40
        trainer.accelerator.scaler.set_backoff_factor(2.0**-32)
        outcome = trained(trainer)
        assert trainer.accelerator.scaler.get_scale() == 2.0**8
        return outcome

    assert_same_runs(row, run, torch.float16)
