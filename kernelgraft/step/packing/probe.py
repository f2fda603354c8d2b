"""Try the step's switches on a small model of a decoder's class, where no table vouches for them.

A leaf's probe cannot do this: any module may mix tokens, count positions, or keep state for a later layer.
Everything here raises `Unsupported`.
"""

import contextlib
import inspect
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft import construction
from ...graft.classes import has_swap, patched_class, set_class, swaps_of, upstream_class
from ...graft.fallbacks import Code, quiet
from ...graft.libraries import configs, transformers
from ...graft.probe import WIDTH, agree, noise, probe_copy
from ...graft.proxy import Proxy
from ...graft.rebind import names_in
from ...graft.records import record_of
from ...graft.swap import Swap
from ...kernels.runtime.torch_private import children_of, tree_leaves
from ...swaps.attention.documents import CountingAttentionSwap, DocumentAttentionSwap, PaddedAttentionSwap
from ...swaps.packed_batch import has_recurrence, separates_documents
from ..modules import layers_of, name_of
from ..state import TRAINING, state_of

_MASKS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# Layers of these types are as good, where they hold a mixer of ours.
_RECURRENT = {"linear_attention", "mamba", "hybrid"}
# Longer than the small model's window, on either side, and of one token.
_SPANS = (0, 40), (0, 7), (13, 40), (0, 1)
_WIDTH, _DOCUMENT, _MORE_PADDING = 40, 23, 9


def _classes_in_layers(decoder: nn.Module) -> set[type[nn.Module]]:
    return {upstream_class(module) for layer in layers_of(decoder) for module in layer.modules()}


def small_decoder(decoder: Any) -> nn.Module:
    try:
        config = configs.shrunken_config(decoder.config)
        vars(config).update(dict.fromkeys(transformers.random_rates(config), 0.0))
        # The others cannot run on a CPU, and a model's forward treats them as it does SDPA.
        if transformers.implementation_of(config) is not transformers.Implementation.EAGER:
            transformers.use_default_attention(config)
        with construction.nested():
            small = configs.small_model(upstream_class(decoder), config).train()
    except Exception as error:
        raise quiet(
            Code.MODULE, f"no small copy could be built to probe it ({type(error).__name__}: {error})"
        ) from None
    missing = _classes_in_layers(decoder) - _classes_in_layers(small)
    if names := [cls.__name__ for cls in missing if cls.__module__.startswith("transformers.models.")]:
        raise quiet(Code.MODULE, f"the small copy that probes it lacks a {min(names)}")
    return small


def _tokens(rows: int) -> Tensor:
    return torch.randint(1, configs.VOCABULARY // 5, (rows, _WIDTH))


def _check_layer_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    named = [dict(value) if isinstance(value, UserDict) else value for value in kwargs.values()]
    for leaf in tree_leaves((args, named)):
        if not isinstance(leaf, Tensor | int | float | None):
            raise quiet(Code.MODULE, f"its {name_of(layer)} takes a {type(leaf).__name__}")
    # Indices may pass from layer to layer. Anything else beside the hidden state is attention's weights.
    hidden, *others = tree_leaves(output)
    if (
        not args
        or not isinstance(hidden, Tensor)
        or any(x is not None and x.is_floating_point() for x in others)
    ):
        raise quiet(Code.MODULE, "its layers do not take one hidden state and return one")


def check_layers(decoder: Any) -> None:
    """Check that the layers share only tensors. A replay runs no Python that could change anything else."""
    config = decoder.config
    if getattr(config, "layerdrop", 0) or getattr(decoder, "layerdrop", 0):
        raise quiet(Code.MODULE, "it skips layers at random")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise quiet(Code.MODULE, "it is one half of an encoder-decoder model")
    small = small_decoder(decoder)
    with contextlib.ExitStack() as hooks:
        for layer in layers_of(small):
            hooks.enter_context(layer.register_forward_hook(_check_layer_call, with_kwargs=True))
        small(input_ids=_tokens(1), use_cache=False)
    if getattr(config, "is_decoder", True) is False:
        output = small(input_ids=_tokens(1), use_cache=True)
        state_of(decoder).makes_cache = transformers.cache_in(output) is not None


def _check_what_a_small_model_hides(decoder: Any) -> None:
    known = _MASKS | _RECURRENT if has_recurrence(decoder) else _MASKS
    others = set(getattr(decoder.config, "layer_types", None) or ()) - known
    if has_swap(decoder, PaddedAttentionSwap):
        others = {name for name in others if name in _RECURRENT or not name.endswith("attention")}
    if others:
        raise quiet(Code.MODULE, f"it has layers of type {min(others)}, which cannot keep documents apart")
    if getattr(decoder.config, "chunk_size_feed_forward", 0):
        raise quiet(Code.MODULE, "its MLPs run in chunks, which must divide the row")
    modules = {upstream_class(module): module for layer in layers_of(decoder) for module in layer.modules()}
    for cls, module in modules.items():
        code = getattr(inspect.unwrap(cls.forward), "__code__", None)
        # It may act only beyond thousands of tokens.
        counts = cls.__name__.endswith(("Attention", "Layer")) and code and "arange" in names_in(code)
        if counts and not has_swap(module, CountingAttentionSwap | PaddedAttentionSwap):
            raise quiet(Code.MODULE, f"its {cls.__name__} counts positions by itself")


def give_swaps(
    small: nn.Module, decoder: nn.Module, choose: Callable[[Swap], Swap | None], *of_decoder: Swap
) -> None:
    """Each module of `small` gets what `choose` makes of the swaps of its like in `decoder`."""
    chosen = {upstream_class(module): swaps for module in decoder.modules() if (swaps := swaps_of(module))}
    for module in small.modules():
        cls = upstream_class(module)
        swaps = *filter(None, map(choose, chosen.get(cls, ()))), *(of_decoder if module is small else ())
        set_class(module, patched_class(cls, swaps))


class _Unchanged(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


def has_unknown_attention(decoder: nn.Module) -> bool:
    """Whether it has one that needs its rows back, and that its table does not name."""
    return PaddedAttentionSwap(known=False) in (
        swap for module in decoder.modules() for swap in swaps_of(module)
    )


def check_outputs_are_passed_on(decoder: Any) -> None:
    """For a decoder with a table: check that it hands each layer the last one's output, and no more."""
    if not has_swap(decoder, DocumentAttentionSwap):
        return
    x, calls = noise(2, 4, WIDTH), []

    def layer(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(len(args) == 1)
        return args[0][:1] + 1

    small = probe_copy(decoder, children={name: _Unchanged() for name in children_of(decoder)})
    layers = [Proxy(real, layer) for real in layers_of(decoder)]
    plain = dict.fromkeys((*transformers.RECORDED, "use_cache"), False)
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    output = type(small).forward(Proxy(small, layers=layers), inputs_embeds=x, attention_mask=mask, **plain)
    if not (calls and all(calls) and agree([x[:1] + len(calls)], [output[0]])):
        raise quiet(Code.FORMULA, "it does more between its layers than to pass their outputs on")


def check_packing(swap: Swap, decoder: Any) -> None:
    """Check that the real tokens alone give a padded batch's outputs. `swap` packs without asking."""
    pads_attention = has_swap(decoder, PaddedAttentionSwap)
    _check_what_a_small_model_hides(decoder)
    small, places = small_decoder(decoder), torch.arange(_WIDTH)
    spans = [(start, end) for start, end in _SPANS if not (pads_attention and start)]
    real = torch.stack([(start <= places) & (places < end) for start, end in spans])
    tokens = _tokens(len(spans))

    def padded(more: int = 0) -> Sequence[Tensor]:
        ids, mask = F.pad(tokens, (0, more)), F.pad(real, (0, more)).long()
        output = small(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True)
        hidden, *others = output.values()
        # What a row has only one of, as a pooler's output, is taken from its first position.
        return [*hidden[:, :_WIDTH][real], *(x[real[:, 0]] for x in others)]

    def packed() -> Sequence[Tensor]:
        return small(input_ids=tokens[:1], position_ids=places[None] % _DOCUMENT, use_cache=False)[0][
            0
        ].unbind()

    give_swaps(small, decoder, lambda own: own.baseline())
    expected_padded, expected_packed = padded(), packed()
    give_swaps(small, decoder, lambda own: own if separates_documents(own) else own.baseline(), swap)
    state = state_of(small)
    # This probe stands for that one, and the copy is on one rank alone.
    state.probed, state.histories[TRAINING].ignored_padding = frozenset(transformers.Implementation), True
    try:
        # A model's own attention may get wider rows, so that they fit a bucket.
        actual = padded(_MORE_PADDING * pads_attention)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise quiet(Code.MODULE, f"a small {name_of(decoder)} fails without its padding ({error})") from None
    if not state.total("dropped"):
        default = "", Code.MODULE, "a small copy kept its padding"
        raise quiet(*next(iter(record_of(small).fallbacks), default)[1:])
    if not agree(expected_padded, actual):
        raise quiet(Code.FORMULA, f"a small {name_of(decoder)} gives other outputs without its padding")
    state_of(decoder).joins_documents = not agree(expected_packed, packed()) or state.joins_documents
