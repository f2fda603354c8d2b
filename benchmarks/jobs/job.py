"""What a fine-tuning job is, and its smaller forms."""

from dataclasses import dataclass, field, replace
from typing import Any

from kernelgraft.commands.bench.timing.batches import Batch

from .contenders import everyone_but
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
    # The GiB that the process may take, as on a smaller card.
    cap: float | None = None
    # One of TRL's trainers, as "SFT" or "DPO", in place of Transformers' own.
    trl: str | None = None
    objective: Objective = NEXT_TOKEN
    # Our own switches.
    switches: dict[str, Any] = field(default_factory=dict)
    # Who runs unless the command line names others.
    contenders: tuple[str, ...] = everyone_but()

    @property
    def training(self) -> str:
        dropout = self.lora.get("lora_dropout")
        words = [
            f"TRL's {self.trl}" if self.trl else "",
            self.objective.description,
            ("QLoRA" if self.nf4 else "LoRA") if self.lora else "all weights",
            f"dropout {dropout}" if dropout else "",
            "checkpointing" if self.checkpointing else "",
            f"within {self.cap:g} GiB" if self.cap else "",
            *(f"`{name}={value}`" for name, value in self.switches.items()),
        ]
        return ", ".join(filter(None, words))

    def _with_config(self, label: str, changes: dict[str, Any]) -> "Job":
        model = replace(self.model, name=f"{label} {self.model.name}", config=self.model.config | changes)
        return replace(self, model=model)

    def shallow(self) -> "Job":
        """Compiles the same kernels in less time and memory."""
        return self._with_config("shallow", self.model.shallow)

    def tiny(self) -> "Job":
        """Takes the same path through the benchmark in seconds. Its figures mean nothing."""
        batch = replace(
            self.batch,
            longest=self.batch.longest // TINY_LENGTHS,
            median=self.batch.median / TINY_LENGTHS,
            shortest=min(self.batch.shortest, 3),
        )
        changes = self.model.shallow | TINY | TINY_BY_TYPE[self.model.model_type]
        return replace(self._with_config("tiny", changes), batch=batch)


@dataclass(frozen=True)
class Schedule:
    """Two passes over `steps` batches. The first `profiled` of them then run again under each profiler."""

    steps: int
    profiled: int
    host_profile: bool = False

    def order(self) -> list[int]:
        """The batch of each step."""
        return [*range(self.steps)] * 2 + [*range(self.profiled)] * (1 + self.host_profile)
