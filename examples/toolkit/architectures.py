"""The shapes of the randomly initialised models. A new architecture is a new row."""

from typing import Any

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "vocab_size": 1024, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2,
    },
    "small": {
        "vocab_size": 32768, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16,
        "num_attention_heads": 16, "num_key_value_heads": 4,
    },
}  # fmt: skip

DEEPSEEK_V4: dict[str, dict[str, Any]] = {
    "tiny": {
        "vocab_size": 1024, "hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1,
        "mlp_layer_types": ["moe"], "n_routed_experts": 4, "num_experts_per_tok": 2,
        "num_attention_heads": 4, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "small": {
        "vocab_size": 32768, "hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 8,
        "mlp_layer_types": ["moe"] * 8, "n_routed_experts": 16, "num_experts_per_tok": 4,
        "num_attention_heads": 8, "head_dim": 256, "q_lora_rank": 512, "o_groups": 2, "o_lora_rank": 512,
        "index_n_heads": 8, "index_head_dim": 64,
    },
}  # fmt: skip

QWEN3_NEXT: dict[str, dict[str, Any]] = {
    "tiny": SIZES["tiny"] | {
        "layer_types": ["linear_attention", "full_attention"], "head_dim": 16,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    },
    "small": SIZES["small"] | {
        "num_hidden_layers": 8, "head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
        "num_experts": 16, "num_experts_per_tok": 4,
    },
}  # fmt: skip

# A letter for each layer: Mamba-2, attention (*), an MLP (-) or experts.
NEMOTRON_H: dict[str, dict[str, Any]] = {
    "tiny": SIZES["tiny"] | {
        "num_hidden_layers": 3, "hybrid_override_pattern": "M*-", "head_dim": 16,
        "mamba_num_heads": 2, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 32,
    },
    "small": SIZES["small"] | {
        "hybrid_override_pattern": "M-MEM*E-" * 2, "head_dim": 64, "mamba_num_heads": 32, "n_groups": 4,
        "n_routed_experts": 16, "num_experts_per_tok": 4,
        "moe_intermediate_size": 512, "moe_shared_expert_intermediate_size": 1024,
    },
}  # fmt: skip

# Transformers' model type, then size, then the arguments of its configuration class.
ARCHITECTURES = {"nemotron": SIZES, "nemotron_h": NEMOTRON_H, "llama": SIZES}
ARCHITECTURES |= {"deepseek_v4": DEEPSEEK_V4, "qwen3_next": QWEN3_NEXT}

# PEFT refuses Mamba's output layer, and fails on subclasses of nn.Linear that are no plain matmul.
NO_LORA = {name: ["out_proj"] for name in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")}
NO_LORA |= {name: ["router"] for name in ("llama4", "llama4_text", "phimoe")} | {"deepseek_v4": ["o_a_proj"]}
