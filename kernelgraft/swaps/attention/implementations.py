"""What each of Transformers' attention implementations makes of the keywords that a model gives it.

They differ: `eager` may cap the scores where `sdpa` does not, and only the flash attentions read a window.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...graft.code import is_written_in
from ...graft.fallbacks import Code, Unsupported
from ...graft.libraries import transformers
from ...graft.libraries.transformers import Implementation
from ...graft.probe import check_once, noise
from ...graft.proxy import Proxy
from ...graft.swap import Forward
from ...kernels.ops.attention.api import packed_attention
from ...kernels.runtime.torch_private import parameters_of
from ..packed_batch import CannotPack, PackedBatch

# Transformers' names for `packed_attention`'s options.
_NAMES = {"softcap": "softcap", "s_aux": "sinks"}
# They change no result, or the mask holds what they say.
_IMMATERIAL = ("output_attentions", "deterministic", "kernel_options")
_KNOWN = {
    Implementation.SDPA: {"is_causal"},
    Implementation.FLASH: {"is_causal", "sliding_window", *_NAMES},
    Implementation.FLEX: {*_NAMES},
    Implementation.EAGER: {"sliding_window", *_NAMES},
}
# A cap shows only on large scores, and a sink on small ones.
_PROBE_SCALES = 0.1, 1.0, 1.0, 10.0, 100.0, 1000.0


def _flash_options(module: Any, tokens: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that the installed kernel would be given."""
    taken = transformers.flash_arguments(module.config, tokens, given)
    before, after = taken.get("window_size", (None, None))
    if before != after:
        raise CannotPack(Code.MASK, "its attention's window is not the same on both sides")
    return {
        "dropout": taken.get("dropout_p", 0.0),
        "softcap": taken.get("softcap"),
        "sinks": taken.get("s_aux", taken.get("learnable_sink")),
        "window": None if before is None else before + 1,
    }


def _eager_and_ours(
    eager: Forward, module: Any, like: tuple[Tensor, ...], given: Mapping[str, Any], applied: tuple[str, ...]
) -> tuple[list[Tensor], list[Tensor]]:
    """Both results on a few tokens. Ours applies the keywords in `applied`."""
    tokens, sinks = torch.arange(len(_PROBE_SCALES), dtype=torch.int32), given.get("s_aux")
    q, k, v = (noise(len(tokens), x.shape[1], x.shape[3]) for x in like)
    q *= torch.tensor(_PROBE_SCALES)[:, None, None]
    small = {name: noise(len(x)) for name, x in parameters_of(module).items() if x is sinks and x is not None}
    named = {name: value for name, value in given.items() if not isinstance(value, Tensor)} | {"dropout": 0.0}
    if sinks is not None:
        named["s_aux"] = next(iter(small.values()), noise(len(sinks)))
    mask = torch.where(tokens <= tokens[:, None], 0.0, torch.finfo(q.dtype).min)[None, None]
    rows = (x.transpose(0, 1)[None] for x in (q, k, v))
    expected = eager(Proxy(module, training=False, **small), *rows, mask, **named)[0][0]
    seen_by = torch.stack((tokens, torch.full_like(tokens, len(tokens))))
    options: dict[str, Any] = {_NAMES[name]: named[name] for name in applied}
    return [expected], [packed_attention(q, k, v, seen_by, scale=given.get("scaling"), **options)]


def _eager_options(
    eager: Forward, module: Any, like: tuple[Tensor, ...], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Each model has an eager function of its own, so a probe finds out which keywords it applies."""
    if not is_written_in(eager, "transformers."):
        raise CannotPack(Code.REPLACED, "someone has replaced its attention function")
    offered = [name for name in _NAMES if given.get(name) is not None]
    settings = eager, module.__class__, given.get("softcap"), given.get("scaling"), *offered
    for count in reversed(range(len(offered) + 1)):
        for applied in itertools.combinations(offered, count):
            run = functools.partial(_eager_and_ours, eager, module, like, given, applied)
            try:
                check_once((*settings, applied), "its eager attention", run)
            except Unsupported as fallback:
                failure = CannotPack(fallback.code, fallback.cause)
            else:
                options = {_NAMES[name]: given[name] for name in applied}
                return options if module.training else options | {"dropout": 0.0}
    raise failure


def options_of(
    theirs: Forward, module: Any, tensors: tuple[Tensor, ...], batch: PackedBatch, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The options with which `packed_attention` computes what `theirs` would from the keywords `given`."""
    kind = transformers.implementation_of(module.config)
    assert kind is not None
    named = {name for name, value in given.items() if value is not None}
    read = named & transformers.keywords_read_by(theirs)
    if unknown := read - {"dropout", "scaling", *_IMMATERIAL, *_KNOWN[kind]}:
        raise CannotPack(Code.ARGUMENT, f"its attention function is given {min(unknown)}")
    is_causal = given["is_causal"] if "is_causal" in named else getattr(module, "is_causal", True)
    if kind in (Implementation.SDPA, Implementation.FLASH) and bool(is_causal) != batch.is_causal:
        raise CannotPack(Code.MASK, "its attention function is not told is_causal as its layer is")
    if batch.documents_by and batch.documents_by not in named:
        raise CannotPack(Code.MASK, f"its attention function is not given {batch.documents_by}")
    options = {"dropout": given.get("dropout", 0.0), "scale": given.get("scaling")}
    if kind is Implementation.FLASH:
        options |= _flash_options(module, tensors[0].shape[2], given)
    elif kind is Implementation.EAGER:
        options |= _eager_options(theirs, module, tensors, given)
    elif kind is Implementation.FLEX:
        if options["dropout"]:
            raise CannotPack(Code.ARGUMENT, "flex_attention has no dropout")
        options |= {_NAMES[name]: given[name] for name in read & _NAMES.keys()}
    return {name: value for name, value in options.items() if value is not None}
