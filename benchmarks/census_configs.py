"""A config for each model type. Some types' defaults lack a value that their model needs."""

import copy
from typing import Any

from transformers import AutoConfig

HEAD = {"head_dim": 128}
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
HALF_ROTATED = {
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
}

SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), HEAD),
    **dict.fromkeys(("deepseek_v2", "dots1"), EXPERTS),
    **{name: {"text_config": HALF_ROTATED} for name in ("glm4v", "glm46v", "glmga")},
    "glm4v_moe": {"text_config": HALF_ROTATED | HEAD},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "chameleon": {"vocabulary_map": {"<image>": 499}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    **{name: {"vision_config": {}} for name in ("gemma4", "gemma4_unified")},
    "hunyuan_vl": {"text_config": HEAD},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "nemotron": {"num_key_value_heads": 8},
    **{name: {"vision_start_token_id": 400} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True, "hidden_size": 128, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def config_of(model_type: str) -> Any:
    return AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {})))
