"""A small model with another's formulas: its kinds of layer, head sizes, epsilons, clamps and RoPE."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

WIDTH, VOCABULARY, EXPERTS = 128, 500, 4
# More than one chunk of the delta rule, and no multiple of any tile.
BATCH, TOKENS = 2, 70

# The most that each setting may be, under the names that the architectures give it.
TEXT_LIMITS = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "moe_latent_size"), 96),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 96),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 96),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("num_attention_heads", "index_n_heads", "linear_num_heads", "mamba_num_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "o_groups"), 1),
    **dict.fromkeys(("sliding_window", "chunk_size", "ssm_state_size"), 16),
}
# The batch has no image, so the vision tower only has to exist.
VISION_LIMITS = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "projection_intermediate_size"), 32),
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 1),
    "out_hidden_size": WIDTH,
}
# A compressor must see several windows.
MAX_COMPRESS_RATE = 8


def _cap(config: Any, limits: dict[str, int]) -> None:
    for name, limit in limits.items():
        value = vars(config).get(name)
        if isinstance(value, int) and value > limit:
            setattr(config, name, limit)


def _keep_one_layer_of_each_kind(config: Any) -> None:
    count = config.num_hidden_layers
    lists = {
        name: value
        for name, value in vars(config).items()
        if name.endswith(("_types", "_type", "_layers")) and name != "mlp_only_layers"
        if isinstance(value, list) and len(value) == count
    }
    step, named = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", None) or ()
    is_dense = [layer in named or (layer + 1) % step != 0 for layer in range(count)]
    kinds = list(zip(is_dense, *lists.values(), strict=True))
    # The second layer stays too, so that a gradient always passes from one to another.
    kept = sorted({*map(kinds.index, kinds), min(1, count - 1)})
    for name, value in lists.items():
        setattr(config, name, [value[layer] for layer in kept])
    if hasattr(config, "decoder_sparse_step"):
        config.decoder_sparse_step = 1
        config.mlp_only_layers = [place for place, layer in enumerate(kept) if is_dense[layer]]
    config.num_hidden_layers = len(kept)


def _shrunken_config(original: Any) -> Any:
    config = copy.deepcopy(original)
    text = config.get_text_config()
    _keep_one_layer_of_each_kind(text)
    if getattr(text, "num_key_value_heads", None):
        is_shared = text.num_key_value_heads < text.num_attention_heads
        text.num_key_value_heads = 1 if is_shared else min(text.num_key_value_heads, 2)
    if hasattr(text, "linear_num_key_heads"):
        text.linear_num_value_heads //= text.linear_num_key_heads
        text.linear_num_key_heads = 1
    if hasattr(text, "compress_rates"):
        text.compress_rates = {
            kind: min(rate, MAX_COMPRESS_RATE) for kind, rate in text.compress_rates.items()
        }
    _cap(text, TEXT_LIMITS)
    if getattr(config, "vision_config", None) is not None:
        _cap(config.vision_config, VISION_LIMITS)
    text.pad_token_id, text.bos_token_id, text.eos_token_id = 0, None, None
    # Large enough that attention, and so RoPE, has an effect.
    text.initializer_range = 0.05
    return config


def shrunken_copy(model: Any) -> nn.Module:
    """A float32 model on the CPU, of the same class as `model` and with the same weights on every call."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        small = type(model)._from_config(_shrunken_config(model.config), dtype=torch.float32)
        for name, parameter in small.named_parameters():
            # A weight that starts at zero or one would hide a wrong formula.
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.1 * torch.randn_like(parameter)
            # At the initial rates of decay, a recurrent state is forgotten after one token.
            if name.endswith("A_log"):
                parameter -= 4
    return small


def random_batch(model: Any) -> dict[str, Tensor]:
    """Tokens, and for a language model labels, of which the first few are ignored."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(1, vocabulary, (BATCH, TOKENS), generator=torch.Generator().manual_seed(0))
    if model.get_output_embeddings() is None:
        return {"input_ids": tokens}
    return {"input_ids": tokens, "labels": torch.where(torch.arange(TOKENS) < 5, -100, tokens)}
