"""What a fine-tuning job is, and its smaller forms."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgraft.commands.bench.timing.batches import IGNORED, Batch, Row, rows_of

from ..case import OURS
from .contenders import Contender, everyone_but
from .images import Image
from .objectives import NEXT_TOKEN, Objective

# Changes to a config that leave a model of every kind of layer, small enough for a CPU.
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"vocab_size": 512, "head_dim": 16}
TINY_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY_BY_TYPE: dict[str, dict[str, Any]] = {
    "llama": {},
    "nemotron": {},
    "qwen3": {},
    "modernbert": {
        "local_attention": 16, "pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2,
        "sep_token_id": 2,
    },
    "deepseek_v4": TINY_EXPERTS | {
        "n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2,
        "o_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16, "hc_sinkhorn_iters": 2,
    },
    "gemma3_text": {"sliding_window": 16, "query_pre_attn_scalar": 16},
    "gemma3": {
        "text_config": {"sliding_window": 16, "query_pre_attn_scalar": 16},
        "vision_config": {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2},
    },
    "gemma4_text": {
        "sliding_window": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 16,
    },
    "qwen3_vl": {
        "text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        "vision_config": {
            "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64,
            "patch_size": 2,
        },
        "image_token_id": 508, "video_token_id": 509, "vision_start_token_id": 510,
        "vision_end_token_id": 511,
    },
    "phi3": {"sliding_window": 63, "pad_token_id": 0, "eos_token_id": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "qwen3_moe": TINY_EXPERTS | {"num_experts": 4},
    "qwen3_next": TINY_EXPERTS | {
        "num_experts": 4, "shared_expert_intermediate_size": 64, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    },
    "nemotron_h": TINY_EXPERTS | {
        "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64, "mamba_num_heads": 8,
        "mamba_head_dim": 16, "ssm_state_size": 16, "chunk_size": 16,
    },
    "glm5_next": TINY_EXPERTS | {
        "n_routed_experts": 4, "num_key_value_heads": 4, "pad_token_id": 0, "q_lora_rank": 16,
        "kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "index_head_dim": 16,
        "index_n_heads": 2, "linear_head_dim": 16, "linear_num_heads": 2, "hc_sinkhorn_iters": 2,
        "vision_config": {
            "depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64, "intermediate_size": 16,
            "projection_intermediate_size": 16,
        },
    },
}  # fmt: skip
TINY_LENGTHS = 32


def _merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply `changes` to a config, and key by key to its text and vision configs."""
    nested = {
        name: config[name] | changes[name] for name in config.keys() & changes if name.endswith("_config")
    }
    return config | changes | nested


def _shorter(batch: Batch) -> Batch:
    longest, median = batch.longest // TINY_LENGTHS, batch.median / TINY_LENGTHS
    return replace(batch, longest=longest, median=median, shortest=min(batch.shortest, 3))


def _after(prompt: Row, row: Row) -> Row:
    unscored = prompt | {"labels": torch.full_like(prompt["labels"], IGNORED)}
    return {name: torch.cat((unscored[name], row[name])) for name in row}


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str
    config: dict[str, Any]
    # Changes to the config that keep every kind of layer, for a rehearsal.
    shallow: dict[str, Any] = field(default_factory=lambda: {"num_hidden_layers": 2})


@dataclass(frozen=True)
class Job:
    name: str
    model: Model
    batch: Batch
    # Keywords of PEFT's `LoraConfig`. Without them, all weights are trained.
    lora: dict[str, Any] = field(default_factory=dict)
    checkpointing: bool = False
    nf4: bool = False
    # With `nf4`: the experts too.
    nf4_experts: bool = False
    # The batches of one optimizer step.
    accumulation: int = 1
    # The steps of each pass, unless the command line says otherwise.
    steps: int = 12
    # The same for the steps under the profiler.
    profiled: int = 4
    # Unscored tokens before the rows. Each prompt begins an equal share of them, which are neighbours.
    prompts: Batch | None = None
    image: Image | None = None
    # The GiB that the process may take, as on a smaller card.
    cap: float | None = None
    # One of `engines.ENGINES`, with a single rank.
    engine: str | None = None
    # "SFT", "DPO" or "GRPO": that trainer of TRL's. GRPO generates the rows that follow the prompts.
    trl: str | None = None
    # Times `Trainer.evaluate` for the loss alone, in place of training.
    evaluates: bool = False
    objective: Objective = NEXT_TOKEN
    # Our own switches.
    switches: dict[str, Any] = field(default_factory=dict)
    # Who runs unless the command line names others.
    contenders: tuple[str, ...] = everyone_but()

    def batches(self, count: int, vocabulary: int) -> list[list[Row]]:
        batches = rows_of(self.batch, count, vocabulary)
        if not self.prompts:
            return batches
        return [
            [_after(prompts[index * len(prompts) // len(rows)], row) for index, row in enumerate(rows)]
            for prompts, rows in zip(rows_of(self.prompts, count, vocabulary), batches, strict=True)
        ]

    @property
    def shape(self) -> str:
        if not self.prompts:
            return str(self.batch)
        sizes = self.prompts
        lengths = f"{sizes.shortest} to {sizes.longest}" if sizes.sigma else sizes.longest
        return f"{self.batch}, after {sizes.rows} prompt{'s' * (sizes.rows > 1)} of {lengths}"

    @property
    def training(self) -> str:
        dropout = self.lora.get("lora_dropout")
        words = [
            f"TRL's {self.trl}" if self.trl else "",
            "loss-only evaluation" if self.evaluates else "",
            self.objective.description,
            ("QLoRA" if self.nf4 else "LoRA") if self.lora else "all weights",
            "experts in 4 bits" if self.nf4_experts else "",
            f"dropout {dropout}" if dropout else "",
            f"accumulation {self.accumulation}" if self.accumulation > 1 else "",
            f"an image of {self.image.side**2} tokens in each row" if self.image else "",
            "checkpointing" if self.checkpointing else "",
            f"under {self.engine}" if self.engine else "",
            f"within {self.cap:g} GiB" if self.cap else "",
            *(f"`{name}={value!r}`" for name, value in self.switches.items()),
        ]
        return ", ".join(filter(None, words))

    def _with_config(self, label: str, changes: dict[str, Any]) -> "Job":
        config = _merged(self.model.config, changes)
        return replace(self, model=replace(self.model, name=f"{label} {self.model.name}", config=config))

    def shallow(self) -> "Job":
        """Compiles the same kernels in less time and memory."""
        return self._with_config("shallow", self.model.shallow)

    def tiny(self) -> "Job":
        """Takes the same path through the benchmark in seconds. Its figures mean nothing."""
        sizes = {"text_config": TINY} if "text_config" in self.model.config else TINY
        changes = _merged(_merged(self.model.shallow, sizes), TINY_BY_TYPE[self.model.model_type])
        return replace(
            self._with_config("tiny", changes),
            batch=_shorter(self.batch),
            prompts=self.prompts and _shorter(self.prompts),
            image=self.image and Image(2),
        )


@dataclass(frozen=True)
class Schedule:
    """Two passes over `steps` batches. The first `profiled` of them then run again under each profiler."""

    steps: int
    profiled: int
    host_profile: bool = False
    # The untimed batches between the passes. A job's first step is never captured, so it runs once more.
    between: tuple[int, ...] = (0,)
    # Whether an untimed GRPO step with short replies goes first.
    warm_up: bool = False

    def fitted(self, job: Job, contender: Contender) -> "Schedule":
        """The schedule by which `contender` runs `job`."""
        if job.evaluates:
            # Without gradients, a bucket is replayed from its third batch on.
            return replace(self, between=(*range(self.steps),) * 2)
        if job.trl == "GRPO" and (contender.method != OURS or contender.switches.get("generate") is False):
            # Such a step takes many seconds, and launches too many kernels to profile.
            return Schedule(steps=1, profiled=0, between=(), warm_up=True)
        return self

    def order(self) -> list[int]:
        """The batch of each step."""
        timed, profiled = [*range(self.steps)], [*range(self.profiled)] * (1 + self.host_profile)
        return [*[0] * self.warm_up, *timed, *self.between, *timed, *profiled]
