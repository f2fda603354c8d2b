"""A stand-in for flash-attn, in plain PyTorch, since that package needs a GPU and a long build.

Transformers' own code around it runs: its mask, its unpadding and its choice of arguments.
"""

import inspect
import itertools

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers import modeling_flash_attention_utils as utils
from transformers.integrations.flash_attention import flash_attention_forward

HUB = "kernels-community/vllm-flash-attn3"


def _document(q, k, v, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, s_aux=None, dropout_p=0.0):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    places = torch.arange(len(k), device=q.device)
    back, (before, after) = (
        places[-len(q) :, None] - places,
        (size % (len(k) + 1) if size < 0 else size for size in window_size),
    )
    scores = scores.masked_fill((back > before) | (-back > (0 if causal else after)), -torch.inf)
    if s_aux is not None:
        scores = torch.cat((scores, s_aux[:, None, None].expand(-1, len(q), 1)), -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., : len(k)], dropout_p)
    return torch.einsum("hij,jhd->ihd", weights.to(v.dtype), v)


def _rows(q, k, v, **options):
    return torch.stack([_document(*row, **options) for row in zip(q, k, v, strict=True)])


def _documents(q, k, v, cu_seqlens_q, cu_seqlens_k, options):
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (cu_seqlens_q, cu_seqlens_k))
    return torch.cat(
        [_document(q[own], k[seen], v[seen], **options) for own, seen in zip(*spans, strict=True)]
    )


# Transformers reads from these signatures what a kernel supports.
def _version_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, *, causal, softmax_scale,
    dropout_p=0.0, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    options = {"window_size": window_size, "softcap": softcap, "dropout_p": dropout_p}
    return _documents(
        q, k, v, cu_seqlens_q, cu_seqlens_k, options | {"causal": causal, "softmax_scale": softmax_scale}
    )


def _version_3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, *, causal, softmax_scale,
    window_size=(-1, -1), softcap=0.0, s_aux=None,
):  # fmt: skip
    options = {"window_size": window_size, "softcap": softcap, "s_aux": s_aux}
    return _documents(
        q, k, v, cu_seqlens_q, cu_seqlens_k, options | {"causal": causal, "softmax_scale": softmax_scale}
    )


def use_stand_in(model, name, monkeypatch):
    """Set the model to `name`, which is flash_attention_2, or a later version that has sinks."""
    if "s_aux is not None" not in inspect.getsource(flash_attention_forward):
        pytest.skip(f"in Transformers {transformers.__version__}, flash attention fails without sinks")
    varlen = _version_2 if name == "flash_attention_2" else _version_3
    for kept in [key for key in vars(utils) if key.endswith("_fn") and key.startswith("_")]:
        monkeypatch.setattr(utils, kept, getattr(utils, kept))
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    found = _rows, varlen, None, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: found)
    # The real kernels take only 16 bits.
    monkeypatch.setattr(utils, "fa_peft_integration_check", lambda q, k, v, _: (q, k, v))
    # As loading a kernel from the Hub does.
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, flash_attention_forward)
    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, name, masking_utils.flash_attention_mask)
    model.config._attn_implementation = name
