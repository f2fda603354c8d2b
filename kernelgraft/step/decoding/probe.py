"""Try decoding on a small model of a decoder's class, where no table vouches for it."""

import copy
from typing import Any

import torch
import torch.nn.functional as F

from ...graft.fallbacks import Code, quiet
from ...graft.libraries import configs, generation
from ...graft.probe import agree
from ...swaps.packed_batch import separates_documents
from ..call import any_weight
from ..modules import name_of
from ..packing.probe import give_swaps, small_decoder
from .cache import PagedCache
from .steps import Steps

# Longer than the small model's window, and the first row's steps cross into a new chunk.
_PROMPT, _PADDING, _STEPS = 31, (0, 26), 3


@torch.no_grad()
def check_decoding(decoder: Any, cache_name: str) -> None:
    """Raise `Unsupported` unless steps on a paged cache give what those on Transformers' own do."""
    small: Any = small_decoder(decoder).eval()
    tokens = torch.randint(1, configs.VOCABULARY // 5, (len(_PADDING), _PROMPT + _STEPS))
    firsts = torch.tensor(_PADDING)
    positions = torch.arange(tokens.shape[1]) - firsts[:, None]

    def inputs(start: int, end: int, cache: Any) -> dict[str, Any]:
        given = {"input_ids": tokens[:, start:end], "position_ids": F.relu(positions[:, start:end])}
        return given | {
            "attention_mask": (positions[:, :end] >= 0).long(),
            cache_name: cache,
            "use_cache": True,
        }

    give_swaps(small, decoder, lambda own: own.baseline())
    theirs = generation.new_cache(small.config)
    small(**inputs(0, _PROMPT, theirs))
    ours, columns = copy.deepcopy(theirs), range(_PROMPT, tokens.shape[1])
    expected = [small(**inputs(column, column + 1, theirs))[0] for column in columns]

    give_swaps(small, decoder, lambda own: own if separates_documents(own) else own.baseline())
    first, running, actual = inputs(_PROMPT, _PROMPT + 1, ours), torch.ones(len(tokens), dtype=torch.bool), []
    steps = Steps(small.config, first, ours, len(tokens), any_weight(small))
    steps.warm_up(small, len(tokens))
    steps.load(first, ours, firsts, _PROMPT, None)
    steps.cursor.rows.copy_(torch.arange(len(tokens)))
    PagedCache(ours, steps.pages, _PROMPT, None, lambda _: None).reserve(running.numpy(), _PROMPT, _STEPS)
    for column in columns:
        steps.inputs["input_ids"].copy_(tokens[:, column, None])
        actual.append(steps.run(small, len(tokens)))
    if not agree(expected, actual):
        raise quiet(Code.FORMULA, f"a small {name_of(decoder)} gives other outputs on a paged cache")
