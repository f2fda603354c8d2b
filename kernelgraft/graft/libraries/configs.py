"""Shrink a Transformers config, but keep its kinds of layer, head sizes, epsilons, clamps and RoPE."""

import copy
import math
import re
from typing import Any

import torch
from torch import nn

WIDTH, VOCABULARY, EXPERTS, HEADS = 128, 500, 4, 2
# A compressor must see several windows.
MAX_COMPRESS_RATE = 8
# A config with sizes under names that we do not know would otherwise build a model of gigabytes.
MAX_PARAMETERS = 100_000_000

# Patterns for the names that the architectures give a setting.
KV_HEADS = r"num_(key_value|kv|global_key_value)_heads"
EXPERT_COUNT = r"(moe_)?(num|n)_(local_|routed_)?experts"
EXPERTS_PER_TOKEN = r"(num_)?experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|num_selected_experts"
MAMBA_GROUPS = r"(mamba_)?n_?groups"

# The most that each setting may be.
_LIMITS = {
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim|mlp_dim)(_mlp|_moe)?": 96,
    r".*(lora_rank|latent_size|_inner)|d_?ff": 96,
    EXPERT_COUNT: EXPERTS,
    EXPERTS_PER_TOKEN: 2,
    r"(?!mamba).*(attention_heads|key_value_heads|n_heads?|num_heads)": HEADS,
    rf"(n|num|topk)_group|{MAMBA_GROUPS}|o_groups|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window|floor_scale|(mamba_|attention_)?chunk_size|(ssm_)?state_size|mamba_d_state": 16,
}
# A batch of text never reaches a vision or audio tower, so it only has to exist.
_TOWER_LIMITS = {
    r"(?!out_|text_).*(hidden_size|intermediate_size|embed_dim|d_model|ffn_dim|mlp_dim)": 32,
    r"depth|(num|n|encoder|decoder)_(\w+_)?layers": 1,
    r".*heads": 1,
    r"out_hidden_size|vocab_size|codebook_size|num_embeddings|.*(channels|project\w*_dim)": WIDTH,
}
# The names of their count, of their size, and of the factor by which they are wider than the model.
MAMBA_HEADS = (
    ("num_heads", "head_dim", "expand"),
    ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
    ("n_mamba_heads", "mamba_headdim", "mamba_expand"),
)


def sizes_named(config: Any, pattern: str) -> dict[str, int]:
    """The config's integer settings whose names match."""
    settings = vars(config).items()
    return {name: size for name, size in settings if type(size) is int and re.fullmatch(pattern, name)}


def _cap(config: Any, limits: dict[str, int]) -> None:
    for name, value in list(vars(config).items()):
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if limit is not None and type(value) is int:
            vars(config)[name] = min(value, limit)
        elif limit is not None and type(value) is list and all(type(item) is int for item in value):
            vars(config)[name] = [min(item, limit) for item in value]


def _keep_one_layer_of_each_kind(config: Any) -> None:
    count = config.num_hidden_layers
    lists = {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, list) and len(value) == count
        if not name.endswith(("mlp_only_layers", "_id", "_ids", "_indices", "architectures"))
    }
    step, named = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", None) or ()
    is_dense = [layer in named or (layer + 1) % step != 0 for layer in range(count)]
    # Gemma's last layers reuse the keys and values of earlier ones.
    reuses_kv = [layer >= count - getattr(config, "num_kv_shared_layers", 0) for layer in range(count)]
    types = [value for name, value in lists.items() if "type" in name or "layer" in name]
    kinds = list(zip(is_dense, reuses_kv, *types, strict=True))
    # The second layer stays too, so that a gradient always passes from one to another.
    kept = sorted({*map(kinds.index, kinds), min(1, count - 1)})
    for name, value in lists.items():
        vars(config)[name] = [value[layer] for layer in kept]
    if any(reuses_kv):
        config.num_kv_shared_layers = sum(reuses_kv[layer] for layer in kept)
    if hasattr(config, "decoder_sparse_step"):
        config.decoder_sparse_step = 1
        config.mlp_only_layers = [place for place, layer in enumerate(kept) if is_dense[layer]]
    if getattr(config, "attn_layer_indices", None):
        config.attn_layer_indices = [len(kept) - 1]
    if getattr(config, "hybrid_layer_ids", None):
        config.hybrid_layer_ids = [
            place for place, layer in enumerate(kept) if layer in config.hybrid_layer_ids
        ]
    for name in list(vars(config)):
        if re.fullmatch(r"num_hidden_layers|num_layers|n_layers?|(encoder|decoder)_layers", name):
            vars(config)[name] = len(kept)


def _narrow(text: Any) -> None:
    """Narrow the model by keeping fewer heads of the same size."""
    width, heads = text.hidden_size, getattr(text, "num_attention_heads", None) or 0
    follows_heads = heads and vars(text).get("head_dim") in (None, width // heads) and width % heads == 0
    narrow = min(heads, HEADS) * (width // heads) if follows_heads else min(width, WIDTH)
    for name, count in sizes_named(text, KV_HEADS).items() if heads else ():
        vars(text)[name] = 1 if count < heads else min(heads, HEADS)
    if hasattr(text, "linear_num_key_heads"):
        text.linear_num_value_heads //= text.linear_num_key_heads
        text.linear_num_key_heads = 1
    for name, value in list(vars(text).items()):
        # Other widths, such as an embedding's or a state space's, keep their share of it.
        is_width = re.fullmatch(
            r"hidden_size|d_model|n_embd|dim|.*(emb\w*_(dim|size)|_width|d_ssm|_hidden_size)", name
        )
        if is_width and type(value) is int and value * narrow % width == 0 and not name.startswith("ffn"):
            vars(text)[name] = value * narrow // width
        elif name == "mamba_num_heads" and type(value) is int:
            vars(text)[name] = max(1, value * narrow // width)


def _fit_mamba_heads(text: Any) -> None:
    """Resize Mamba-2's heads so that they fill its inner width."""
    settings = vars(text)
    for count, size, factor in MAMBA_HEADS:
        if all(type(settings.get(name)) is int for name in (count, size, factor)):
            inner = settings.get("mamba_d_ssm") or settings[factor] * text.hidden_size
            settings[size] = math.gcd(inner, settings[size])
            settings[count] = inner // settings[size]


def _shrink_text(text: Any) -> None:
    _keep_one_layer_of_each_kind(text)
    _narrow(text)
    if hasattr(text, "compress_rates"):
        text.compress_rates = {
            kind: min(rate, MAX_COMPRESS_RATE) for kind, rate in text.compress_rates.items()
        }
    _cap(text, _LIMITS)
    _fit_mamba_heads(text)
    vars(text).update(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    # Large enough that attention, and so RoPE, has an effect.
    text.initializer_range = 0.05


def _shrink_parts(config: Any, text: Any) -> None:
    from transformers import PreTrainedConfig

    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            if part is not text:
                _cap(part, _LIMITS if config is text else _TOWER_LIMITS)
            _shrink_parts(part, text)


def shrunken_config(original: Any) -> Any:
    config = copy.deepcopy(original)
    texts = [part for part in vars(config).values() if part is config.get_text_config(decoder=True)]
    text = texts[0] if texts else config
    _shrink_text(text)
    _shrink_parts(config, text)
    return config


def small_model(cls: Any, config: Any) -> nn.Module:
    """A float32 model on the CPU, with the same weights on every call. `config` is a shrunken one."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in cls(copy.deepcopy(config)).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"a shrunken {cls.__name__} still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        small = cls(config).float()
        for name, parameter in small.named_parameters():
            # A weight that starts at zero or one would hide a wrong formula.
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.1 * torch.randn_like(parameter)
            # At the initial rates of decay, a recurrent state is forgotten after one token.
            if name.endswith("A_log"):
                parameter -= 4
    return small
