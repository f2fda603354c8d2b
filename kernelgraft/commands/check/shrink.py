"""A small model with another's formulas, and a batch for it."""

from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import upstream_class
from ...graft.libraries.configs import shrunken_config, small_model

# More than one chunk of the delta rule, and no multiple of any tile.
BATCH, TOKENS = 2, 70


def shrunken_copy(model: Any) -> nn.Module:
    return small_model(upstream_class(model), shrunken_config(model.config))


def random_batch(model: Any) -> dict[str, Tensor]:
    """Tokens, and for a language model labels, of which the first few are ignored."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(1, vocabulary, (BATCH, TOKENS), generator=torch.Generator().manual_seed(0))
    if model.get_output_embeddings() is None:
        return {"input_ids": tokens}
    return {"input_ids": tokens, "labels": torch.where(torch.arange(TOKENS) < 5, -100, tokens)}
