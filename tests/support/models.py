"""The table of architectures that drives the patching and convergence checks. A new model is a new row."""

import copy
import dataclasses
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from toolkit.architectures import NO_LORA
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.models.mamba2 import modeling_mamba2

from support import DEVICE

VOCABULARY = 131
PAD = 130
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention, and so RoPE, has an effect.
    "initializer_range": 0.1,
}


@dataclass(frozen=True)
class Model:
    model_type: str
    # None for a type that has no table.
    family: str | None
    # The launches of the forward kernels in one training step, and the other kernels that it must launch.
    forward: dict[str, int]
    backward: tuple[str, ...]
    config: dict = field(default_factory=dict)
    # The fewest layers that hold every kernel, for the long runs.
    shallow: dict = field(default_factory=lambda: {"num_hidden_layers": 1})
    # For a multimodal model, the config of its vision tower. `config` then describes its text model.
    vision: dict | None = None
    # The settings of a multimodal model that are beside those two configs.
    outer: dict = field(default_factory=dict)
    is_encoder: bool = False

    def __repr__(self):
        return self.model_type

    @property
    def auto(self):
        if self.is_encoder:
            return AutoModelForMaskedLM
        return AutoModelForCausalLM if self.vision is None else AutoModelForImageTextToText

    def make_config(self, **changes):
        if self.model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"Transformers {transformers.__version__} has no {self.model_type}")
        settings = copy.deepcopy(TINY | self.config | changes)
        if self.vision is not None:
            settings = {"text_config": settings, "vision_config": dict(self.vision), **self.outer}
        return AutoConfig.for_model(self.model_type, **settings)

    def build(self, auto=None, dtype=torch.float32, lora=False, **changes):
        """The same weights on every call. None is a plain zero or one, which would hide a wrong formula."""
        torch.manual_seed(0)
        model = (auto or self.auto).from_config(self.make_config(**changes))
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith(("linear_attn.A_log", "mixer.A_log", "mamba.A_log")):
                # At upstream's rates of decay, a state is forgotten after one token.
                parameter.data -= 4
            elif name.endswith("forget_gate.A_log"):
                parameter.data /= 8
            elif name.endswith("q_norm.weight") and self.model_type.startswith("gemma4"):
                # Its attention has no other scale, and would be too sharp to judge in bf16.
                parameter.data /= 4
            elif not parameter.any():
                parameter.data.normal_(std=0.1)
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):
                # A hash router's table starts empty, and would send every token to the first expert.
                buffer.copy_(torch.arange(buffer.numel()).view_as(buffer) % EXPERTS["n_routed_experts"])
        model = model.to(DEVICE, dtype).train()
        return with_lora(model) if lora else model

    def assert_kernels_ran(self, launched):
        assert set(launched) >= {*self.forward, *self.backward}


# GLM's patch merger and the attention of HY's tower have forms that the probes refuse.
REFUSED = ("PatchMerger", "VLVisionAttention")
# PEFT takes "all-linear" and a name like gate_proj to mean the experts too, and has no DoRA or dropout there.
LINEAR_LAYERS = r".*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **options}
    if type(model).__name__.endswith("ForMaskedLM"):
        options["task_type"] = None
    options["exclude_modules"] = NO_LORA.get(model.config.model_type)
    # PEFT's default makes B zero, and so every gradient of A.
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **options))


LLAMA = Model(
    "llama",
    "llama",
    {"norm_forward": 5, "swiglu_forward": 2, "rope": 2, "cross_entropy": 1},
    ("norm_backward", "swiglu_backward"),
)
NEMOTRON = Model(
    "nemotron",
    "nemotron",
    {"norm_forward": 5, "relu_squared_forward": 2, "rope": 2, "cross_entropy": 1},
    ("norm_backward", "relu_squared_backward"),
)

# What one layer launches.
RECURRENCE = {"conv_forward": 1, "recurrence_prepare": 1, "recurrence_scan_forward": 1}
RECURRENCE_BACKWARD = ("conv_backward", "recurrence_scan_backward")
KDA = RECURRENCE | {"forget_gate_forward": 1, "channel_masks": 1, "channel_decay": 1}
KDA_BACKWARD = (*RECURRENCE_BACKWARD, "channel_state_gradients", "forget_gate_backward")
# In older releases the scan is part of the layer's forward, which stays.
HAS_MAMBA_HELPERS = hasattr(modeling_mamba2, "mamba2_chunk_scan")
MAMBA = RECURRENCE if HAS_MAMBA_HELPERS else {}
MAMBA_BACKWARD = (*RECURRENCE_BACKWARD, "recurrence_key_gradients") if HAS_MAMBA_HELPERS else ()

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The limit is low enough to be met, and the interpreter pays for every Sinkhorn round.
HYPER = {
    **EXPERTS,
    "swiglu_limit": 1.0,
    "hc_sinkhorn_iters": 2,
    "q_lora_rank": 24,
    "index_head_dim": 16,
    "index_n_heads": 2,
}
LATENT_ATTENTION = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
HYPER_BACKWARD = (
    "norm_backward", "swiglu_backward", "mhc_mix_backward", "mhc_coefficients_backward",
    "mhc_stream_gradient",
)  # fmt: skip


def hyper_launches(*, head, blocks, **others):
    """For two layers, of which `blocks` have experts."""
    return {
        "mhc_project": 4 + head, "mhc_coefficients_forward": 4 + head, "mhc_mix_forward": 8 + head,
        "experts_collect": blocks, "swiglu_forward": 2 + blocks,
        "cross_entropy": 1, **others,
    }  # fmt: skip


DEEPSEEK_V4 = Model(
    "deepseek_v4",
    "mhc",
    hyper_launches(head=1, blocks=2, norm_forward=14, rope=10)
    | {f"attention_{stage}": 2 for stage in ("schedule", "scores", "softmax", "over_keys")},
    (*HYPER_BACKWARD, "attention_over_queries"),
    HYPER | {
        "intermediate_size": 32, "num_key_value_heads": 1, "partial_rotary_factor": 0.5, "sliding_window": 8,
        "o_groups": 2, "o_lora_rank": 16, "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    shallow={"num_hidden_layers": 1, "mlp_layer_types": ["moe"], "layer_types": ["sliding_attention"]},
)  # fmt: skip
GLM5_NEXT = Model(
    "glm5_next",
    "mhc",
    hyper_launches(head=0, blocks=1, norm_forward=8) | KDA,
    (*HYPER_BACKWARD, *KDA_BACKWARD),
    HYPER | LATENT_ATTENTION | {
        "linear_head_dim": 8, "linear_num_heads": 2, "index_kpool": 4, "index_topk": 64,
        "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"],
    },
    shallow={},
    vision={
        "depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 48, "intermediate_size": 16,
        "projection_intermediate_size": 16, "patch_size": 2,
    },
)  # fmt: skip
HY_V4 = Model(
    "hy_v4",
    "mhc",
    hyper_launches(head=1, blocks=1, norm_forward=9, rope=4),
    HYPER_BACKWARD,
    HYPER | LATENT_ATTENTION | {"qk_rope_head_dim": 8, "index_topk": 64, "hc_magnitude": 1.5},
    shallow={"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
)
HY_V4_VL = dataclasses.replace(
    HY_V4,
    model_type="hy_v4_vl",
    config=HY_V4.config | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    vision={
        "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "out_hidden_size": 48,
        "intermediate_size": 16, "patch_size": 2, "max_image_size": 16,
    },
)  # fmt: skip

QWEN3_MOE = Model(
    "qwen3_moe",
    "llama",
    LLAMA.forward | {"norm_forward": 9, "experts_collect": 1},
    ("norm_backward", "experts_activation_backward"),
    {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
)
LIKE_LLAMA = [
    dataclasses.replace(LLAMA, model_type="mistral", config={"sliding_window": 8}),
    dataclasses.replace(LLAMA, model_type="qwen2"),
    dataclasses.replace(LLAMA, model_type="qwen3", forward=LLAMA.forward | {"norm_forward": 9}),
    QWEN3_MOE,
]
NEMOTRON_H = Model(
    "nemotron_h",
    "nemotron",
    {
        "norm_forward": 6, "relu_squared_forward": 3, "experts_collect": 1,
        "cross_entropy": 1, **MAMBA,
    },
    (*NEMOTRON.backward, *MAMBA_BACKWARD),
    EXPERTS | {
        "num_hidden_layers": 4, "layers_block_type": ["mamba", "mlp", "attention", "moe"], "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 32, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2,
        "ssm_state_size": 8,
    },
    shallow={"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"]},
)  # fmt: skip

QWEN3_5 = Model(
    "qwen3_5",
    "qwen3_next",
    {
        "norm_forward": 8, "swiglu_forward": 2, "rope": 1, "sigmoid_gate": 1, "cross_entropy": 1,
        "conv_forward": 1, "recurrence_prepare": 1, "recurrence_scan_forward": 1,
    },
    ("norm_backward", "swiglu_backward", "conv_backward", "recurrence_scan_backward",
    "recurrence_key_gradients"),
    {
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16,
        "linear_value_head_dim": 24, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    },
    shallow={"linear_num_value_heads": 1},
    vision={
        "depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 48, "intermediate_size": 16,
        "patch_size": 2, "num_position_embeddings": 16,
    },
)  # fmt: skip
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    forward=QWEN3_5.forward | {"swiglu_forward": 4, "experts_collect": 2},
    config=QWEN3_5.config | {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
)  # fmt: skip
QWEN3_NEXT = dataclasses.replace(QWEN3_5_MOE, model_type="qwen3_next", vision=None)


QWEN4 = dataclasses.replace(
    QWEN3_5,
    model_type="qwen4",
    forward=QWEN3_5.forward | {"norm_forward": 10, "rope": 3, "sigmoid_gate": 6, "mhc_mix_forward": 4},
    backward=(*QWEN3_5.backward, "mhc_mix_backward"),
    config=QWEN3_5.config | {
        "hc_count": 3, "hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
        "indexer_budget": 64, "indexer_compress_ratio": 4,
    },
)  # fmt: skip
QWEN4_MOE = dataclasses.replace(
    QWEN4,
    model_type="qwen4_moe",
    forward=QWEN4.forward | {"swiglu_forward": 4, "experts_collect": 2},
    config=QWEN3_5_MOE.config | QWEN4.config,
)
QWEN4_EXP = dataclasses.replace(QWEN4_MOE, model_type="qwen4_exp")

DELTA_MODELS = [QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE]
HYPER_MODELS = [DEEPSEEK_V4, GLM5_NEXT, HY_V4, HY_V4_VL]
QWEN4_MODELS = [QWEN4, QWEN4_MOE, QWEN4_EXP]
MODELS = [LLAMA, NEMOTRON, *HYPER_MODELS, *DELTA_MODELS, *QWEN4_MODELS, NEMOTRON_H, *LIKE_LLAMA]

GEMMA3 = Model(
    "gemma3_text",
    None,
    LLAMA.forward | {"norm_forward": 13},
    LLAMA.backward,
    {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
    shallow={"num_hidden_layers": 1, "layer_types": ["sliding_attention"]},
)
PHI3 = dataclasses.replace(LLAMA, model_type="phi3", family=None)
GPT_OSS = dataclasses.replace(
    GEMMA3,
    model_type="gpt_oss",
    forward=LLAMA.forward | {"experts_collect": 2},
    backward=("norm_backward", "experts_activation_backward"),
    config=GEMMA3.config | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
)
QWEN3_VL = Model(
    "qwen3_vl",
    None,
    LLAMA.forward | {"norm_forward": 9},
    LLAMA.backward,
    {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
    vision=QWEN3_5.vision | {"deepstack_visual_indexes": [0]},
)
# Its last layer reuses keys and values, and each layer has an input of its own.
GEMMA4 = Model(
    "gemma4_text",
    None,
    LLAMA.forward | {"norm_forward": 24, "swiglu_forward": 6, "rope": 5},
    LLAMA.backward,
    {
        "num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "sliding_window": 8, "global_head_dim": 32, "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": VOCABULARY,
        # With smaller weights or narrower inputs, the unpatched model in bf16 is too far off to judge by.
        "initializer_range": 0.2, "hidden_size_per_layer_input": 32,
    },
    shallow={},
)  # fmt: skip
LLAMA4 = Model(
    "llama4_text",
    None,
    LLAMA.forward | {"norm_forward": 9, "swiglu_forward": 3, "experts_collect": 1},
    (*LLAMA.backward, "experts_activation_backward"),
    {
        "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32,
        "intermediate_size_mlp": 80, "interleave_moe_layer_step": 2,
    },
    shallow={"num_hidden_layers": 1, "interleave_moe_layer_step": 1},
)  # fmt: skip
BERT = Model(
    "bert",
    None,
    {"norm_forward": 6, "swiglu_forward": 3},
    LLAMA.backward,
    {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    is_encoder=True,
)
MODERNBERT = dataclasses.replace(
    BERT,
    model_type="modernbert",
    forward=BERT.forward | {"rope": 2},
    config={"head_dim": 12, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    # A global layer and a local one.
    shallow={},
)
# Its values are narrower than its keys.
DEEPSEEK_V3 = Model(
    "deepseek_v3",
    None,
    LLAMA.forward | {"norm_forward": 9},
    LLAMA.backward,
    LATENT_ATTENTION | {"q_lora_rank": 24, "head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
)
# Their parts are found by proposals alone.
WITHOUT_A_TABLE = [GEMMA3, PHI3, GPT_OSS, QWEN3_VL, GEMMA4, LLAMA4]

MAMBA2 = Model(
    "mamba2",
    None,
    MAMBA,
    MAMBA_BACKWARD,
    {"num_heads": 6, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 8},
)
BAMBA = dataclasses.replace(
    MAMBA2,
    model_type="bamba",
    config={
        "mamba_n_heads": 6, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8,
        "mamba_chunk_size": 8, "attn_layer_indices": [1],
    },
)  # fmt: skip
FALCON_H1 = dataclasses.replace(
    BAMBA,
    model_type="falcon_h1",
    config=BAMBA.config | {
        "num_hidden_layers": 1, "mamba_d_ssm": 96, "mamba_rms_norm": True, "mamba_norm_before_gate": False,
        "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7], "ssm_in_multiplier": 1.3,
    },
)  # fmt: skip
GRANITE_HYBRID = dataclasses.replace(
    BAMBA,
    model_type="granitemoehybrid",
    config=BAMBA.config | {
        "layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32,
    },
)  # fmt: skip
ZAMBA2 = dataclasses.replace(
    MAMBA2,
    model_type="zamba2",
    config={
        "n_mamba_heads": 6, "mamba_ngroups": 2, "mamba_d_state": 8, "chunk_size": 8, "adapter_rank": 4,
        "layers_block_type": ["mamba", "hybrid"], "num_key_value_heads": 4, "head_dim": 24,
    },
)  # fmt: skip
KIMI_LINEAR = Model(
    "kimi_linear",
    None,
    KDA,
    KDA_BACKWARD,
    DEEPSEEK_V3.config | {
        "linear_head_dim": 8, "linear_num_heads": 2, "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "dense"],
    },
)  # fmt: skip
# For the rows without a table, `forward` has only what one mixer launches.
MAMBA_MODELS = [NEMOTRON_H, MAMBA2, BAMBA, FALCON_H1, GRANITE_HYBRID, ZAMBA2]
KDA_MODELS = [GLM5_NEXT, KIMI_LINEAR]

# One model for each family. The others are made of the same swaps.
LEADS = [LLAMA, NEMOTRON, DEEPSEEK_V4, QWEN3_NEXT]

every_model = pytest.mark.parametrize("row", MODELS, ids=repr)


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)
