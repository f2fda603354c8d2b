"""Sizes that must fit each other. Transformers builds a model without them, which fails at its first call.

The shrunken copy has sizes of its own, and would hide that.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ...graft.libraries import configs

_POSITIVE = "vocab_size|hidden_size|num_hidden_layers|num_attention_heads"
# A count and the number of groups that share it evenly, each by a pattern for its names.
_SHARED_EVENLY = (
    ("num_attention_heads", configs.KV_HEADS),
    ("linear_num_value_heads", "linear_num_key_heads"),
    ("|".join(["mamba_num_heads", *(count for count, _, _ in configs.MAMBA_HEADS)]), configs.MAMBA_GROUPS),
    (configs.EXPERT_COUNT, "n_group"),
)
# A count, and how many of those are chosen.
_CHOSEN_FROM = ((configs.EXPERT_COUNT, configs.EXPERTS_PER_TOKEN), ("n_group", "topk_group"))


def _pairs(config: Any, table: Any) -> Iterator[tuple[int, int, str, str]]:
    """The two values of each row that `config` has, and their names. A count of 0 turns a part off."""
    for row in table:
        wholes, parts = (configs.sizes_named(config, pattern).items() for pattern in row)
        for (whole, count), (part, size) in product(wholes, parts):
            if count:
                yield count, size, f"{whole}={count}", f"{part}={size}"


def size_errors(config: Any) -> Iterator[str]:
    """Describe each size in a text model's config that does not fit another."""
    for name, size in configs.sizes_named(config, _POSITIVE).items():
        if size < 1:
            yield f"{name}={size} is not positive"
    for count, groups, whole, part in _pairs(config, _SHARED_EVENLY):
        if groups < 1 or count % groups:
            yield f"{part} does not divide {whole}"
    for count, chosen, whole, part in _pairs(config, _CHOSEN_FROM):
        if not 0 <= chosen <= count:
            yield f"{part} cannot be chosen from {whole}"
