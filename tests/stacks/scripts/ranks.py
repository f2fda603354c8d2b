"""What each rank of a launch runs: every case for every family, patched against unpatched."""

import contextlib
import functools
import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import conftest  # noqa: F401 (the tests' environment)
import one_gpu
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from stacks import test_trl
from support import ON_GPU, PACKED_ATTENTION, launches, uneven
from support.generation import forced, prompts
from support.graphs import codes_of, decoded, decoder_of, dropped, graphs_here, replayed, report_on
from support.guards import left_besides_linear_layers
from support.memory import small_card
from support.models import LEADS, LINEAR_LAYERS, LLAMA, QWEN3_MOE, with_lora
from support.quantised import four_bit_config
from support.runs import (
    LOSS_KERNELS,
    Version,
    assert_same_runs,
    has_experts,
    logprobs_from_logits,
    outcome_of,
    skipped_if_unpatched_fails,
    unpatched,
    weighted_sum,
)
from support.steps import collate, records, step
from support.training import CHECKPOINTING
from torch.distributed.fsdp import FSDPModule
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import kernelgraft
from benchmarks import small_machine
from kernelgraft.graft.fallbacks import Code
from kernelgraft.kernels.runtime import device
from kernelgraft.step.graphs.layer import LayerGraphs
from kernelgraft.step.graphs.state import Graphs, has_graphs
from kernelgraft.step.state import TRAINING, state_of
from kernelgraft.swaps import relu_squared_mlp

STACK, FOLDER, *CHOSEN = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]
IS_ZERO, IS_FSDP = STACK.startswith("zero"), STACK.startswith("fsdp")
OPTIONS = f"{CHECKPOINTING}_kwargs"
# Unpatched too, FSDP1 resumes without Adam's state. So there a resumed run is compared with a resumed one.
LOSES_STATE = STACK == "fsdp1"
IS_SHARDED = IS_FSDP or STACK == "zero3"
NEVER_REPLAYS = STACK in ("fsdp1", "zero3")
FOR_TINY_MODELS = {
    # DeepSpeed would keep tensors as small as these whole.
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    # Each run's bucket outlives it, and takes 2 GB by default.
    "reduce_bucket_size": 2**20,
    # Only then does ZeRO-1 reduce gradients as they arrive.
    "overlap_comm": STACK == "zero1",
}


def own_part(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().to("cpu", copy=True)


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
    version, row, folder, kind=transformers.Trainer, collator=collate, adapt=None, config=None,
    in_4_bits=False, data=None, **settings,
):  # fmt: skip
    # A nudge would flip 4-bit codes, so there it goes to the adapters.
    path = saved(Version() if in_4_bits else version, row, folder, **config or {})
    args = version.arguments(folder, use_cpu=not ON_GPU and not IS_ZERO, ddp_timeout=300, **settings)
    if IS_ZERO:
        args.deepspeed_plugin.deepspeed_config["zero_optimization"] |= FOR_TINY_MODELS
    loading = {}
    if in_4_bits:
        # A sharded layer's tensors must all have one dtype.
        storage = version.precision if IS_SHARDED else torch.uint8
        quantization = four_bit_config(row, version.precision, bnb_4bit_quant_storage=storage)
        loading = {"quantization_config": quantization, "dtype": version.precision}
    model = row.auto.from_pretrained(path, **loading)
    model = adapt(model) if adapt else model
    if in_4_bits:
        version.nudged(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    trainer = kind(
        model, args, data_collator=collator, train_dataset=data or records(32), eval_dataset=records(4)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(trainer, **options):
    trainer.train(**options)
    if STACK == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    elif IS_ZERO:
        assert f"zero{trainer.model_wrapped.zero_optimization_stage():d}" == STACK
        assert trainer.model_wrapped.zero_cpu_offload() == ("offload_optimizer" in FOR_TINY_MODELS)
    elif STACK == "fsdp1":
        assert isinstance(trainer.model_wrapped, torch.distributed.fsdp.FullyShardedDataParallel)
    else:
        assert hasattr(trainer.model.get_output_embeddings().weight, "placements"), "the head is not sharded"
    assert trainer.accelerator.mixed_precision == ("bf16" if trainer.args.bf16 else "no")
    assert STACK != "zero3" or torch.nn.functional.linear.__module__.startswith("deepspeed")
    if trainer.args.use_kernelgraft:
        assert not left_besides_linear_layers(trainer.model)
        is_quantised = getattr(trainer.model, "is_loaded_in_4bit", False)
        wraps_adapters = STACK == "fsdp1" and hasattr(trainer.model, "peft_config")
        falls_back = wraps_adapters or (is_quantised and IS_SHARDED)
        left = kernelgraft.report(trainer.model).left
        assert {entry.code for entry in left} == ({Code.SHARDED} if falls_back else set()), left
        if device.has_graphs(trainer.args.device) and NEVER_REPLAYS:
            assert Code.SHARDED in codes_of(trainer.model, "cuda_graphs"), report_on(
                trainer.model, "cuda_graphs"
            )
    return own_outcome(trainer)


def own_outcome(trainer):
    if STACK in ("zero1", "zero2"):
        # DeepSpeed has linked the parameters to their state before the second group had any.
        trainer.model_wrapped.optimizer._relink_hp_params_optimizer_state()
    return outcome_of(trainer, own_part)


def assert_same_in(precision, row, run, **options):
    def guarded(version):
        # Transformers keeps some of its modules in float32, which a stack's bfloat16 may not expect.
        doubtful = precision == torch.bfloat16 and not version.patched
        with skipped_if_unpatched_fails(row, "run in bfloat16") if doubtful else contextlib.nullcontext():
            return run(version)

    assert_same_runs(row, guarded, precision, **options)


def training(row, folder, precision=torch.float32, **options):
    def run(version):
        trainer = a_trainer(version, row, folder, **options)
        outcome = trained(trainer)
        return of_every_rank(outcome | {"evaluation": torch.tensor(trainer.evaluate()["eval_loss"])})

    assert_same_in(precision, row, run)


def uneven_rows(row, folder):
    """Each rank drops its own padding, and runs packed attention. On a GPU, whole layers replay."""

    def run(version):
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        trainer = a_trainer(version, row, folder, checkpointing=True, **settings)
        with launches() as launched:
            outcome = trained(trainer)
        if version.patched:
            assert dropped(trainer.model) and set(launched) >= set(PACKED_ATTENTION)
            # FSDP2 takes a step to capture each of two shapes, and ZeRO one to show its gradients' order.
            lost = 2 if IS_FSDP else IS_ZERO and dist.get_world_size() > 1
            replays = 3 - lost if ON_GPU and not NEVER_REPLAYS else 0
            assert replayed(trainer.model) == replays, report_on(trainer.model, "cuda_graphs")
        return of_every_rank(outcome)

    with pytest.MonkeyPatch.context() as monkeypatch:
        if not ON_GPU:
            monkeypatch.setattr(device, "lacks_fast_dots", lambda _, dtype: dtype not in device.KERNEL_DTYPES)
        assert_same_in(torch.bfloat16 if ON_GPU else torch.float32, row, run)


def weights_of(trainer):
    read = own_part
    if IS_ZERO:
        from deepspeed.utils import safe_get_full_fp32_param as read
    return {f"{name} itself": read(p) for name, p in trainer.model.named_parameters() if p.requires_grad}


class WithAFailedCapture(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if inputs["attention_mask"].sum(1).tolist() == list(uneven.UNCAPTURED):
                # The pass is under way by then, and must start again.
                refusal = mock.Mock(side_effect=RuntimeError("the test refuses this capture"))
                monkeypatch.setattr(LayerGraphs, "capture_backward", refusal)
            return super().training_step(model, inputs, *args)


def assert_decided_alone(model, row, is_lean):
    """That this rank took the paths which its batches are to cause."""
    state, codes = state_of(decoder_of(model)), codes_of(model, "cuda_graphs")
    assert dropped(model) and bool(state.total("shared")) == (row.family in ("llama", "nemotron"))
    if is_lean:
        history, has_tiles = state.history(TRAINING), STACK in ("ddp", "fsdp2")
        assert history.most_offloaded and bool(history.tiled) == has_tiles, report_on(model, "offload")
    if os.environ.get("FSDP_OFFLOAD_PARAMS") == "true":
        assert not replayed(model) and codes & {Code.OFFLOADED, Code.SHARDED}, report_on(model, "cuda_graphs")
        assert "PyTorch reference" not in kernelgraft.report(model).backend
    if not has_graphs(decoder_of(model)):
        return
    if STACK == "fsdp2" and os.environ["FSDP_ACTIVATION_CHECKPOINTING"] == "true":
        assert not replayed(model) and Code.CHECKPOINTING in codes, report_on(model, "cuda_graphs")
    elif NEVER_REPLAYS or (IS_FSDP and getattr(model, "is_loaded_in_4bit", False)):
        assert not replayed(model) and Code.SHARDED in codes, report_on(model, "cuda_graphs")
    else:
        # Under FSDP2, a step that captures one of the four shapes replays nothing.
        assert replayed(model) >= 8 - 4 * IS_FSDP, report_on(model, "cuda_graphs")
        assert Code.LARGE_BATCH in codes and (Code.CAPTURE_FAILED in codes) == (dist.get_rank() == 1)


@contextlib.contextmanager
def kernels_here(monkeypatch):
    """The interpreter runs what a Hopper GPU would, where a large batch has its ReLU² MLP fused."""
    monkeypatch.setattr(device, "lacks_fast_dots", lambda _, dtype: dtype not in device.KERNEL_DTYPES)
    gains = mock.Mock(side_effect=lambda x, *_: x.shape[:-1].numel() > uneven.MOST_REPLAYED)
    monkeypatch.setattr(relu_squared_mlp, "epilogue", mock.Mock(gains=gains))
    yield None


def twenty_steps(row, folder, setting=graphs_here, kind=WithAFailedCapture, **options):
    """The ranks differ in all that each decides alone. Llama also resumes from the tenth step."""
    if dist.get_world_size() == 1:
        pytest.skip("needs two processes")
    options |= {"max_steps": len(uneven.BATCHES), "per_device_train_batch_size": 1, "data": uneven.RECORDS}
    options |= {"train_sampling_strategy": "sequential", "save_steps": 10}
    if row is LLAMA:
        options["config"] = options.get("config", {}) | {"num_hidden_layers": 2}

    def outcome(version, saves=False, **start):
        trainer = a_trainer(
            version, row, folder, kind, lambda rows: uneven.batch_at(rows[0]["input_ids"]),
            save_strategy="steps" if saves else "no", **options,
        )  # fmt: skip
        return trainer.model, trained(trainer, **start) | weights_of(trainer)

    def run(version):
        resumes = (version.patched or LOSES_STATE) and row is LLAMA and setting is graphs_here
        model, straight = outcome(version, saves=resumes)
        if version.patched:
            assert_decided_alone(model, row, options.get("kernelgraft_config", {}).get("offload"))
        dist.barrier()
        checkpoint = str(folder / str(version) / "checkpoint-10")
        resumed = outcome(version, resume_from_checkpoint=checkpoint)[1] if resumes else straight
        return of_every_rank(straight | {f"{name}, resumed": x for name, x in resumed.items()})

    with pytest.MonkeyPatch.context() as monkeypatch, setting(monkeypatch) as dtype:
        most_tokens = Graphs.most_tokens
        monkeypatch.setattr(
            Graphs, "most_tokens", lambda *args: min(most_tokens(*args), uneven.MOST_REPLAYED)
        )
        # Imitated graphs run each op's reference.
        has_kernels = ON_GPU or setting is kernels_here
        assert_same_in(
            dtype or torch.float32, row, run, without=() if has_kernels else (*row.forward, *row.backward)
        )


def one_lean_rank(row, folder):
    """Only the second rank offloads, and runs tiles where the engine allows them."""
    switches = {"strict": True, "offload": dist.get_rank() == 1}
    with pytest.MonkeyPatch.context() as monkeypatch, small_card(monkeypatch):
        twenty_steps(row, folder, checkpointing=True, kernelgraft_config=switches)


def leaf_modules(row, folder, name=None, **options):
    """ZeRO-3 hooks a leaf module as a whole. `name` is part of its class's name; None keeps the defaults."""
    from deepspeed.utils import z3_leaf_module

    class WithLeaves(WithAFailedCapture):
        def train(self, **start):
            if name:
                classes = {type(x).__name__ for x in self.model.modules() if name in type(x).__name__}
                config = self.args.deepspeed_plugin.deepspeed_config["zero_optimization"]
                config["leaf_module"] = {"classes": list(classes)}
            super().train(**start)
            assert any(map(z3_leaf_module, self.model.modules()))

    twenty_steps(row, folder, kind=WithLeaves, **options)


def default_leaves(_, folder):
    """DeepSpeed makes Qwen3-MoE's blocks leaf modules unasked."""
    leaf_modules(QWEN3_MOE, folder, config={"output_router_logits": True})


def fsdps_checkpointing(row, folder):
    with mock.patch.dict(os.environ, FSDP_ACTIVATION_CHECKPOINTING="true"):
        twenty_steps(row, folder)


def offloaded(row, folder):
    """FSDP and ZeRO-3 keep their shards on the host, and every ZeRO its optimizer."""
    on_the_host = {"offload_optimizer": {"device": "cpu"}}
    if STACK == "zero3":
        on_the_host["offload_param"] = {"device": "cpu"}
    with (
        mock.patch.dict(os.environ, {"FSDP_OFFLOAD_PARAMS": "true"} if IS_FSDP else {}),
        mock.patch.dict(FOR_TINY_MODELS, on_the_host),
    ):
        twenty_steps(row, folder)


def small_weights_stay_whole(row, folder):
    """As ZeRO-3 has it by default. Here those are the norms' weights and the adapters."""
    with mock.patch.dict(
        FOR_TINY_MODELS, stage3_param_persistence_threshold=600, stage3_max_reuse_distance=10**9
    ):
        twenty_steps(row, folder, adapt=with_lora, checkpointing=True)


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
        if not (version.patched or resumes or LOSES_STATE):
            return of_every_rank(straight)
        checkpoint = folder / str(version) / "checkpoint-1"
        dist.barrier()
        if STACK == "ddp":
            # Trainer itself does not load experts back, since it saves them under other names.
            trainer = build(adapt=lambda _: row.auto.from_pretrained(checkpoint))
        else:
            shards = "pytorch_model_fsdp_0/*.distcp" if IS_FSDP else "global_step1/*optim_states.pt"
            assert len(list(checkpoint.glob(shards))) == dist.get_world_size()
            trainer = build()
        return of_every_rank(trained(trainer, resume_from_checkpoint=str(checkpoint)))

    if has_experts(row):
        with skipped_if_unpatched_fails(row, "resume"):
            unpatched(functools.partial(run, resumes=True), Version())
    assert_same_runs(row, run)


@contextlib.contextmanager
def gathered(trainer):
    """As GRPO's trainer has the model while it generates. Under FSDP2, the program must gather it itself."""
    from trl.models.utils import unwrap_model_for_generation

    units = [module for module in trainer.model.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False)
        unit.unshard()
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        yield model
    for unit in units:
        unit.set_reshard_after_forward(True)
        unit.reshard()


class Generating(transformers.TrainerCallback):
    """After each step, the ranks make different numbers of tokens. The second then falls back once."""

    def __init__(self, trainer):
        self.trainer, self.logits = trainer, {}

    def on_step_end(self, args, state, control, **_):
        step, rank = state.global_step, dist.get_rank()
        batch = prompts(side=str.ljust if (step, rank) == (2, 1) else str.rjust)
        # A row that stops early has a step started for it, and one at its limit has none.
        end = batch["input_ids"].shape[1] + 9 + 3 * ((step + rank) % 2)
        stops = [lambda tokens, *_, **__: tokens.new_full((len(tokens),), tokens.shape[1] >= end).bool()]
        with gathered(self.trainer) as model:
            options = {"max_new_tokens": 9 if (step, rank) == (3, 1) else 14, "stopping_criteria": stops}
            self.logits[f"logits after step {step}"] = forced(model, batch, use_cache=True, **options)[
                "logits"
            ]


def generation(row, folder, **options):
    def run(version):
        trainer = a_trainer(version, row, folder, max_steps=3, **options)
        trainer.add_callback(generating := Generating(trainer))
        outcome = trained(trainer)
        if version.patched:
            made, by_graphs = decoded(trainer.model)
            # A call makes 8 steps or more, of which one is watched before the capture.
            assert made > by_graphs >= 7 * (3 - dist.get_rank()), report_on(trainer.model, "generate")
            assert (Code.MASK in codes_of(trainer.model, "generate")) == (dist.get_rank() == 1)
        return of_every_rank(outcome | generating.logits)

    with pytest.MonkeyPatch.context() as monkeypatch, graphs_here(monkeypatch):
        assert_same_runs(row, run, without=() if ON_GPU else (*row.forward, *row.backward))


def grpo(row, folder):
    """TRL's own trainer. It gathers ZeRO-3's weights to generate, and leaves FSDP's sharded."""

    def run(version):
        settings = test_trl.GRPO | {"max_completion_length": 10, "generation_kwargs": {"min_new_tokens": 10}}
        settings |= {"use_cpu": not ON_GPU and not IS_ZERO, "beta": 0.0, "checkpointing": True}
        model = with_lora(row.auto.from_pretrained(saved(version, row, folder)))
        trainer = test_trl.trl_trainer(
            "GRPO", version, model, test_trl.prompts(16), folder, settings, reward_funcs=test_trl.reward
        )
        if IS_ZERO:
            trainer.args.deepspeed_plugin.deepspeed_config["zero_optimization"] |= FOR_TINY_MODELS
        trainer.train()
        outcome = own_outcome(trainer)
        if version.patched:
            assert bool(decoded(trainer.model)[1]) != IS_FSDP, report_on(trainer.model, "generate")
        # The advantages of a group cancel, which leaves a loss of mere rounding.
        del outcome["losses"]
        return of_every_rank(outcome)

    # A sharded head has a fused loss only in a call with labels.
    without = LOSS_KERNELS * IS_SHARDED if ON_GPU else (*row.forward, *row.backward)
    with pytest.MonkeyPatch.context() as monkeypatch, graphs_here(monkeypatch):
        assert_same_runs(row, run, without=without)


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


def with_narrow_lora(model):
    """Outside autocast, as under ZeRO, only adapters in the model's own dtype run on our kernels."""
    dtype, model = model.dtype, with_lora(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model


def saved_in(node, seen):
    if node is not None and node not in seen:
        seen.add(node)
        if node.name() in ("LinearGroupFunctionBackward", "MLPFunctionBackward"):
            yield from node.saved_tensors
        for earlier, _ in node.next_functions:
            yield from saved_in(earlier, seen)


class KeepsNoGatheredWeight(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        result = super().compute_loss(model, inputs, **options)
        # Later steps prefetch for the backward pass.
        if STACK == "zero3" and self.args.use_kernelgraft and not self.state.global_step:
            weights = [x for x in saved_in(result.grad_fn, set()) if hasattr(x, "ds_id")]
            # Seven layers with two matrices of an adapter each, and all of them freed by now.
            assert [x.numel() for x in weights] == [0] * 21, [x.shape for x in weights]
        return result


def fused_lora(row, folder, **options):
    """In 16 bits, where the adapters have kernels of their own. ZeRO-3 prefetches from the third step on."""
    # A replay's launches are not counted.
    switches = {"strict": True, "cuda_graphs": NEVER_REPLAYS}
    with launches() as launched:
        training(
            row,
            folder,
            torch.bfloat16,
            adapt=with_narrow_lora,
            max_steps=4,
            kernelgraft_config=switches,
            **options,
        )
    # FSDP1 wraps each adapter on its own. Otherwise a layer has four groups.
    assert launched["lora_down_gradient"] == (0 if STACK == "fsdp1" else 4 * 4), launched


def with_a_saved_head(model):
    return with_lora(model, modules_to_save=["lm_head"])


FOR_EVERY_FAMILY = {
    "accumulation": functools.partial(training, gradient_accumulation_steps=2),
    "bfloat16-checkpointing": functools.partial(training, precision=torch.bfloat16, checkpointing=True),
    "idle-rank": an_idle_rank,
    "resuming": resuming,
    "twenty-steps-all-weights": twenty_steps,
    "twenty-steps-lora": functools.partial(
        twenty_steps,
        adapt=functools.partial(with_lora, target_modules=LINEAR_LAYERS),
        checkpointing=True,
        # Enough for the activations of a short batch, and not for those of a long one.
        kernelgraft_config={"strict": True, "activation_budget": 2**-11},
    ),
    "token_logprobs-bfloat16": functools.partial(logprobs, precision=torch.bfloat16),
}
# On a GPU the other cases run the kernels too.
if not ON_GPU and STACK in ("fsdp2", "zero2", "zero3"):
    FOR_EVERY_FAMILY["twenty-steps-interpreted"] = functools.partial(twenty_steps, setting=kernels_here)
FOR_LLAMA = {
    "uneven-rows": uneven_rows,
    "twenty-steps-qlora": functools.partial(
        twenty_steps, adapt=with_lora, in_4_bits=True, config={"hidden_size": 64, "intermediate_size": 128}
    ),
    "twenty-steps-frozen-first-layer": functools.partial(
        twenty_steps, adapt=functools.partial(with_lora, target_modules=["q_proj"], layers_to_transform=[1])
    ),
    "tied": functools.partial(training, config={"tie_word_embeddings": True}),
    "lora": functools.partial(fused_lora, kind=KeepsNoGatheredWeight),
    "lora-checkpointing": functools.partial(fused_lora, checkpointing=True),
    "lora-reentrant": functools.partial(
        fused_lora, checkpointing=True, ddp_find_unused_parameters=False, **{OPTIONS: {"use_reentrant": True}}
    ),
    "lora-saved-head": functools.partial(training, adapt=with_a_saved_head),
    "token_logprobs": logprobs,
}


if STACK == "zero3":
    FOR_EVERY_FAMILY["twenty-steps-leaf-layers"] = functools.partial(leaf_modules, name="DecoderLayer")
    FOR_LLAMA |= {
        "twenty-steps-leaf-layers-lora": functools.partial(
            leaf_modules, name="DecoderLayer", adapt=with_lora, checkpointing=True
        ),
        "twenty-steps-default-leaves": default_leaves,
        "twenty-steps-persistent-weights": small_weights_stay_whole,
    }
if STACK == "ddp":
    FOR_LLAMA["twenty-steps-static-graph"] = functools.partial(
        twenty_steps, ddp_static_graph=True, checkpointing=True
    )
# FSDP offloads only from a GPU.
if IS_ZERO or (IS_FSDP and ON_GPU):
    FOR_LLAMA["offloaded-twenty-steps"] = offloaded
if IS_FSDP:
    FOR_EVERY_FAMILY["twenty-steps-fsdps-checkpointing"] = fsdps_checkpointing
if STACK != "fsdp1":
    FOR_LLAMA |= {
        "twenty-steps-one-lean-rank": one_lean_rank,
        "grpo": grpo,
        "generation": generation,
        "generation-lora": functools.partial(generation, adapt=with_lora),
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
    if torch.cuda.device_count() == 1 < int(os.environ["WORLD_SIZE"]):
        one_gpu.share_one_gpu()
    if not ON_GPU and not IS_ZERO:
        small_machine.allow_resuming_on_cpus()
    if not ON_GPU and IS_FSDP:
        small_machine.allow_fsdp_on_cpus()
    if not ON_GPU and IS_ZERO:
        small_machine.allow_deepspeed_on_cpus()
    transformers.logging.disable_progress_bar()
    logging.getLogger("kernelgraft").setLevel(logging.WARNING)
    PartialState(cpu=not ON_GPU and not IS_ZERO)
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
