"""The models that jobs and studies share, and how peers are put on them.

A job's process may choose its own Transformers, so that is not imported at the top.
"""

import copy
from typing import Any

import torch

from kernelgraft.commands.bench.timing.training import auto_class_of, training_device

from .case import peer

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
NEMOTRON = {
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "num_hidden_layers": 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 256000,
}
NEMOTRON_H = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEM*EME",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 32,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
GEMMA3_1B = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262144,
}
# With the vision tower of the larger Gemma 3 models.
GEMMA3_MULTIMODAL = {
    "text_config": GEMMA3_1B,
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
# Transformers' defaults are the other sizes of these three.
GEMMA4 = {"num_hidden_layers": 12}
PHI3_MINI = {"sliding_window": 2047}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_VL_2B = {
    "text_config": QWEN3_SMALL | {"hidden_size": 2048, "intermediate_size": 6144},
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "tie_word_embeddings": True,
}
QWEN3_14B = QWEN3_SMALL | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}
QWEN3_32B = QWEN3_14B | {"intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
QWEN3_30B_A3B = {"num_hidden_layers": 48, "head_dim": 128}
NEMOTRON_3_NANO = NEMOTRON_H | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "n_routed_experts": 128,
}
QWEN3_MOE = {"num_hidden_layers": 6}
QWEN3_NEXT = {"num_hidden_layers": 4, "num_experts": 128}
DEEPSEEK_V4 = {"num_hidden_layers": 4, "mlp_layer_types": ["moe"] * 4, "n_routed_experts": 16}

# Three layers of KDA, and one of sparse attention with the experts. Text never reaches the vision tower.
GLM5_NEXT = {"num_hidden_layers": 4, "n_routed_experts": 16, "vision_config": {"depth": 1}}


def config_of(model_type: str, config: dict[str, Any]) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config))


def random_model(model_type: str, config: dict[str, Any], auto_class: str | None = None) -> Any:
    """The same bf16 weights at each call, with the language head unless `auto_class` names another."""
    import transformers

    settings = config_of(model_type, config)
    settings.get_text_config().use_cache = False
    auto = getattr(transformers, auto_class) if auto_class else auto_class_of(settings)
    torch.manual_seed(0)
    with torch.device(training_device()):
        return auto.from_config(settings, dtype=torch.bfloat16).train()


def apply_liger(model: Any, fused_loss: bool = True) -> None:
    name = f"apply_liger_kernel_to_{model.config.model_type}"
    options = {} if fused_loss else {"fused_linear_cross_entropy": False, "cross_entropy": True}
    peer(f"liger_kernel.transformers.monkey_patch.{name}")(model=model, **options)


def apply_compile(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)


def apply_torchao(model: Any) -> None:
    """fp8 with one scale a tensor, in compiled layers."""
    peer("torchao.float8.convert_to_float8_training")(model.model.layers)
    apply_compile(model)


def with_lora(model: Any, task_type: str = "CAUSAL_LM", **settings: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(task_type=task_type, **settings))
