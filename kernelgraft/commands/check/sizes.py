"""Sizes that must fit each other. Transformers builds a model without them, which fails at its first call.

The shrunken copy has sizes of its own, and would hide that.
"""

from collections.abc import Iterator
from typing import Any

_HEADS = ("num_attention_heads",)
_MAMBA_HEADS = ("mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")

_POSITIVE = ("vocab_size", "hidden_size", "num_hidden_layers", *_HEADS)
# A count and the number of groups that share it evenly, each by the names that the architectures give it.
_SHARED_EVENLY = (
    (_HEADS, ("num_key_value_heads", "num_kv_heads")),
    (_HEADS, ("num_global_key_value_heads",)),
    (("linear_num_value_heads",), ("linear_num_key_heads",)),
    (_MAMBA_HEADS, ("mamba_n_groups", "mamba_ngroups", "n_groups")),
    (_EXPERTS, ("n_group",)),
)
# A count, and how many of those are chosen.
_CHOSEN_FROM = (
    (_EXPERTS, ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")),
    (("n_group",), ("topk_group",)),
)


def _pairs(config: Any, table: Any) -> Iterator[tuple[int, int, str, str]]:
    """The two values of each row that `config` has, and their names. A count of 0 turns a part off."""
    settings = {name: value for name, value in vars(config).items() if type(value) is int}
    for row in table:
        whole, part = (next(filter(settings.__contains__, names), None) for names in row)
        if whole and part and settings[whole]:
            yield settings[whole], settings[part], f"{whole}={settings[whole]}", f"{part}={settings[part]}"


def misfits(config: Any) -> Iterator[str]:
    """Describe each size in a text model's config that does not fit another."""
    for name in _POSITIVE:
        if type(size := vars(config).get(name)) is int and size < 1:
            yield f"{name}={size} is not positive"
    for count, groups, whole, part in _pairs(config, _SHARED_EVENLY):
        if groups < 1 or count % groups:
            yield f"{part} does not divide {whole}"
    for count, chosen, whole, part in _pairs(config, _CHOSEN_FROM):
        if not 0 <= chosen <= count:
            yield f"{part} cannot be chosen from {whole}"
