"""What each rank of a launch runs: every case for every family, patched against unpatched."""

import contextlib
import functools
import json
import logging
import sys
import time
import traceback
from pathlib import Path

import conftest  # noqa: F401 (the tests' environment)
import pytest
import small_machine
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from support import ON_GPU
from support.graphs import dropped, replayed, report_on
from support.guards import left_besides_linear_layers
from support.models import LEADS, LLAMA, with_lora
from support.runs import (
    LOSS_KERNELS,
    Version,
    assert_same_runs,
    has_experts,
    logprobs_from_logits,
    outcome_of,
    skipped_if_unpatched_fails,
    weighted_sum,
)
from support.steps import collate, records, step
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import kernelgraft

STACK, FOLDER, *CHOSEN = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]


def own_part(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().cpu()


def of_every_rank(results):
    """The same on each rank, so that all ranks judge alike and none is left waiting."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, {name: own_part(value) for name, value in results.items()})
    return {f"{name} on rank {rank}": x for rank, found in enumerate(gathered) for name, x in found.items()}


def saved(version, row, folder, **changes):
    # Or the model would be built in shards.
    unset_hf_deepspeed_config()
    model = version.build(row, **changes)
    model.save_pretrained(folder / f"{version}-model", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return folder / f"{version}-model"


def a_trainer(
    version, row, folder, kind=transformers.Trainer, collator=collate, adapt=None, config=None, **settings
):
    if STACK == "zero3" and ON_GPU and "linear_num_value_heads" in row.config:
        # DeepSpeed packs a layer's tensors, and a vector of one value would misalign the grouped matmul's.
        config = {"linear_num_value_heads": 8}
    path = saved(version, row, folder, **config or {})
    args = version.arguments(folder, use_cpu=not ON_GPU and STACK != "zero3", ddp_timeout=300, **settings)
    if STACK == "zero3":
        zero = args.deepspeed_plugin.deepspeed_config["zero_optimization"]
        # DeepSpeed would keep tensors as small as these whole.
        zero["stage3_param_persistence_threshold"] = 0
        # Each run's bucket outlives it, and takes 2 GB by default.
        zero["reduce_bucket_size"] = 2**20
    model = row.auto.from_pretrained(path)
    trainer = kind(
        adapt(model) if adapt else model, args,
        data_collator=collator, train_dataset=records(32), eval_dataset=records(4),
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(trainer, **options):
    trainer.train(**options)
    head = trainer.model.get_output_embeddings().weight
    if STACK == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    else:
        assert hasattr(head, "ds_id" if STACK == "zero3" else "placements"), "the head is not sharded"
    assert trainer.accelerator.mixed_precision == ("bf16" if trainer.args.bf16 else "no")
    assert STACK != "zero3" or torch.nn.functional.linear.__module__.startswith("deepspeed")
    if trainer.args.use_kernelgraft:
        assert not left_besides_linear_layers(trainer.model)
        # Only ZeRO-3 gathers each linear layer on its own.
        assert bool(kernelgraft.report(trainer.model).left) == (STACK == "zero3")
        assert ("left alone" in report_on(trainer.model, "cuda_graphs")) == (ON_GPU and STACK != "ddp")
    return outcome_of(trainer)


def assert_same_in(precision, row, run):
    def guarded(version):
        # Transformers keeps some of its modules in float32, which a stack's bfloat16 may not expect.
        doubtful = precision == torch.bfloat16 and not version.patched
        with skipped_if_unpatched_fails(row, "run in bfloat16") if doubtful else contextlib.nullcontext():
            return run(version)

    assert_same_runs(row, guarded, precision)


def training(row, folder, precision=torch.float32, **options):
    def run(version):
        trainer = a_trainer(version, row, folder, **options)
        outcome = trained(trainer)
        return of_every_rank(outcome | {"evaluation": torch.tensor(trainer.evaluate()["eval_loss"])})

    assert_same_in(precision, row, run)


def uneven_rows(row, folder):
    """Each rank drops its own padding. Under DDP on a GPU, the layers are replayed too."""

    def run(version):
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        trainer = a_trainer(version, row, folder, checkpointing=True, **settings)
        outcome = trained(trainer)
        if version.patched:
            assert dropped(trainer.model)
            assert replayed(trainer.model) == (3 if ON_GPU and STACK == "ddp" else 0)
        return of_every_rank(outcome)

    assert_same_in(torch.bfloat16, row, run)


def nothing_to_learn_on_the_last_rank(rows):
    batch = collate(rows)
    if dist.get_rank() == dist.get_world_size() - 1:
        batch["labels"].fill_(-100)
    return batch


def an_idle_rank(row, folder):
    if dist.get_world_size() == 1:
        pytest.skip("needs two processes")

    def run(version):
        return of_every_rank(
            trained(a_trainer(version, row, folder, collator=nothing_to_learn_on_the_last_rank))
        )

    # With no token left, there is no row for the loss's kernel.
    assert_same_runs(row, run, without=LOSS_KERNELS if dist.get_rank() == 1 else ())


def resuming(row, folder):
    def run(version, resumes=False):
        build = functools.partial(a_trainer, version, row, folder, save_strategy="steps", save_steps=1)
        straight = trained(build())
        if not (version.patched or resumes):
            return of_every_rank(straight)
        checkpoint = folder / str(version) / "checkpoint-1"
        dist.barrier()
        if STACK == "ddp":
            # Trainer itself does not load experts back, since it saves them under other names.
            trainer = build(adapt=lambda _: row.auto.from_pretrained(checkpoint))
        else:
            shards = "pytorch_model_fsdp_0/*.distcp" if STACK == "fsdp2" else "global_step1/*optim_states.pt"
            assert len(list(checkpoint.glob(shards))) == dist.get_world_size()
            trainer = build()
        return of_every_rank(trained(trainer, resume_from_checkpoint=str(checkpoint)))

    if has_experts(row):
        with skipped_if_unpatched_fails(row, "resume"):
            run(Version(), resumes=True)
    assert_same_runs(row, run)


class OnLogprobs(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        score = kernelgraft.token_logprobs if self.args.use_kernelgraft else logprobs_from_logits
        self.logprobs = score(model, inputs)
        return weighted_sum(self.logprobs)


def logprobs(row, folder, precision=torch.float32):
    def run(version):
        trainer = a_trainer(version, row, folder, OnLogprobs)
        outcome = trained(trainer)
        # FSDP rounds what a module returns to 16 bits.
        assert not torch.equal(trainer.logprobs, trainer.logprobs.bfloat16().float())
        return of_every_rank(outcome | {"logprobs": trainer.logprobs})

    assert_same_in(precision, row, run)


def split_model(row, folder, experts, patched_first):
    """Tensor parallelism, or expert parallelism, as Transformers' own plans have it."""
    if dist.get_world_size() == 1:
        pytest.skip("needs two processes")
    config = DistributedConfig(tp_size=2, enable_expert_parallel=experts)
    # The vocabulary and the key heads must divide.
    changes = {"vocab_size": 132}
    if "linear_num_key_heads" in row.config:
        changes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}

    def loaded(version):
        path = saved(version, row, folder, **changes)
        with getattr(kernelgraft, f"apply_kernels_to_{row.family}")() as future:
            if not (version.patched and patched_first):
                future.undo()
            model = row.auto.from_pretrained(path, distributed_config=config).train()
        assert any(hasattr(parameter, "placements") for parameter in model.parameters()), "it has no plan"
        return model if patched_first else version.patch(model, strict=False)

    with skipped_if_unpatched_fails(row, "be split"):
        step(loaded(Version()))

    model = loaded(Version(patched=True))
    left = left_besides_linear_layers(model)
    head_is_split = hasattr(model.lm_head.weight, "placements")
    assert left == ({"fused_loss": "its head is split by tensor parallelism"} if head_is_split else {})
    without = LOSS_KERNELS if head_is_split else ()
    assert_same_runs(row, lambda version: of_every_rank(step(loaded(version))), without=without)


def with_a_saved_head(model):
    return with_lora(model, modules_to_save=["lm_head"])


FOR_EVERY_FAMILY = {
    "accumulation": functools.partial(training, gradient_accumulation_steps=2),
    "bfloat16-checkpointing": functools.partial(training, precision=torch.bfloat16, checkpointing=True),
    "idle-rank": an_idle_rank,
    "resuming": resuming,
    "token_logprobs-bfloat16": functools.partial(logprobs, precision=torch.bfloat16),
}
FOR_LLAMA = {
    "uneven-rows": uneven_rows,
    "tied": functools.partial(training, config={"tie_word_embeddings": True}),
    "lora": functools.partial(training, adapt=with_lora),
    "lora-saved-head": functools.partial(training, adapt=with_a_saved_head),
    "token_logprobs": logprobs,
}


def cases():
    for row in LEADS:
        if STACK == "split":
            kinds = {"tensors": False} | ({"experts": True} if has_experts(row) else {})
            own = {
                f"{kind}-{order}": functools.partial(split_model, experts=experts, patched_first=first)
                for kind, experts in kinds.items()
                for order, first in (("patched-first", True), ("loaded-first", False))
            }
        else:
            own = FOR_EVERY_FAMILY | (FOR_LLAMA if row is LLAMA else {})
        for name, case in own.items():
            if not CHOSEN or any(word in f"{row}-{name}" for word in CHOSEN):
                yield f"{row}-{name}", functools.partial(case, row)


def main():
    if not ON_GPU and STACK == "ddp":
        small_machine.allow_resuming_on_cpus()
    if not ON_GPU and STACK == "fsdp2":
        small_machine.allow_fsdp_on_cpus()
    if not ON_GPU and STACK == "zero3":
        small_machine.allow_deepspeed_on_cpus()
    transformers.logging.disable_progress_bar()
    logging.getLogger("kernelgraft").setLevel(logging.WARNING)
    PartialState(cpu=not ON_GPU and STACK != "zero3")
    if STACK == "ddp" and dist.get_world_size() == 1:
        small_machine.allow_ddp_in_one_process()
    verdicts = {}
    for name, case in cases():
        start = time.monotonic()
        try:
            case(FOLDER / name)
            verdicts[name] = "passed"
        except pytest.skip.Exception as reason:
            verdicts[name] = f"skipped: {reason}"
        except Exception:
            # The other rank may be waiting for this one.
            if dist.get_world_size() > 1:
                print(f"{name} failed", flush=True)
                raise
            verdicts[name] = traceback.format_exc()
        print(f"{name} ({time.monotonic() - start:.0f} s): {verdicts[name]}", flush=True)
    (FOLDER / f"rank-{dist.get_rank()}.json").write_text(json.dumps(verdicts))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
