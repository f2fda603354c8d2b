"""Give each document of a packed batch a row of its own, for a decoder whose attention cannot tell them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.libraries import transformers
from ...graft.swap import Forward, KernelSwap, Recognition, Swap
from ...kernels.runtime.device import may_synchronize, safe_attention_width
from ...kernels.runtime.torch_private import tree_map_only
from ...swaps.mixers.documents import document_starts
from ...swaps.packed_batch import PackedBatch
from .layers import BOUNDARIES

_INPUTS = ("input_ids", "inputs_embeds")


def _as_packed(inputs: Tensor, given: dict[str, Any]) -> PackedBatch | None:
    """The batch as the packed form of one with a row for each document. None if no row has several."""
    starts = document_starts(inputs, given, given.get("position_ids"))
    if starts is None or not starts[:, 1:].any():
        return None
    starts = starts.clone()
    starts[:, 0] = True
    firsts, documents = starts.flatten().nonzero()[:, 0], starts.flatten().cumsum(0) - 1
    within = torch.arange(len(documents), device=inputs.device) - firsts[documents]
    width = safe_attention_width(int(within.max()) + 1)
    return PackedBatch(documents * width + within, len(documents), len(firsts), width)


@dataclass(eq=False)
class DocumentRows:
    parameters: tuple[str, ...]

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        names = [name for name in _INPUTS if given.get(name) is not None]
        keeps_its_shape = (
            len(names) != 1
            or any(given.get(name) is not None for name in ("attention_mask", *transformers.CACHE))
            or transformers.setting("output_attentions", given, module.config)
            or not may_synchronize(given[names[0]])
        )
        batch = None if keeps_its_shape else _as_packed(given[names[0]], given)
        if batch is None:
            return inner(module, *args, **kwargs)

        inputs = given[names[0]]
        assert batch.indices is not None
        mask = batch.indices.new_zeros(batch.rows * batch.width).index_fill_(0, batch.indices, 1)
        as_rows = {name: value for name, value in given.items() if name not in (*BOUNDARIES, "position_ids")}
        as_rows[names[0]] = batch.unpack(inputs.flatten(0, 1)[None])
        as_rows |= {"attention_mask": mask.view(batch.rows, batch.width), "return_dict": True}
        output = inner(module, **as_rows)

        @functools.cache
        def packed(x: Tensor) -> Tensor:
            """Routers' logits have one dimension for all tokens."""
            tokens = batch.pack(x.unflatten(0, (batch.rows, batch.width)) if x.ndim == 2 else x)[0]
            return tokens if x.ndim == 2 else tokens.unflatten(0, inputs.shape[:2])

        for name in ("last_hidden_state", "hidden_states", "router_logits"):
            if output.get(name) is not None:
                output[name] = tree_map_only(Tensor, packed, output[name])
        return (
            output.to_tuple()
            if transformers.setting("return_dict", given, module.config) is False
            else output
        )


@dataclass(frozen=True)
class DocumentRowsSwap(KernelSwap):
    """For a decoder that reads no positions. It goes outside the decoder's other swaps."""

    switch = "linear_attention"
    kernel = "a row for each packed document"
    compiles = False
    displaces_hub = False

    def baseline(self) -> Swap:
        return self

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def recognise(self, module: nn.Module, found: Recognition) -> DocumentRows:
        return DocumentRows(found.parameters)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if hasattr(module, "rotary_emb"):
            raise Unsupported(Code.MODULE, "it has positions, which need not count from the start of a row")
