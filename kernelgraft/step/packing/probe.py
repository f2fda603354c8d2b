"""Try the step's switches on a small model of a decoder's class, where no table vouches for them.

A leaf's probe cannot do this: any module may mix tokens, count positions, or keep state for a later layer.
Everything here raises `Unsupported`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...graft import construction
from ...graft.classes import patched_class, set_class, swaps_of, upstream_class
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import configs, transformers
from ...graft.probe import TOLERANCE
from ...graft.rebind import names_in
from ...graft.records import record_of
from ...graft.swap import Swap
from ...swaps.mixers.documents import has_recurrence
from ..modules import LAYERS, check_attention_is_one_of, has_attention, name_of
from ..scored import Scored, scoring
from .unpad import JOINS_DOCUMENTS

_MASKS = {"full_attention", "sliding_attention", "attention"}
# Layers of these types are as good, where they hold a mixer of ours.
_RECURRENT = {"linear_attention", "mamba", "hybrid"}
# Longer than the small model's window, on either side, and of one token.
_SPANS = (0, 40), (0, 7), (13, 40), (0, 1)
_WIDTH, _DOCUMENT = 40, 23


def _classes_in_layers(decoder: nn.Module) -> set[type[nn.Module]]:
    return {upstream_class(module) for module in getattr(decoder, LAYERS).modules()}


def _small_decoder(decoder: Any) -> nn.Module:
    try:
        config = configs.shrunken_config(decoder.config)
        vars(config).update(dict.fromkeys(transformers.random_rates(config), 0.0))
        transformers.use_default_attention(config)
        with construction.unheard():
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


def _check_layer_call(
    is_hybrid: bool, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> None:
    """A hybrid's layers may take more by position, and return empty places beside the hidden state.

    Elsewhere that is the mark of an encoder or of its decoder, which have not been tried.
    """
    values = *args, *kwargs.values()
    leaves = [leaf for value in values for leaf in (value if type(value) is tuple else (value,))]
    if not all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves):
        raise quiet(Code.MODULE, "its layers share more than tensors")
    if is_hybrid:
        args = args[:1]
        if type(output) is tuple and all(other is None for other in output[1:]):
            output = output[0]
    if len(args) != 1 or not isinstance(output, Tensor):
        raise quiet(Code.MODULE, "its layers do not take one hidden state and return one")


def prove_layers_stand_alone(decoder: Any) -> None:
    """Every switch calls the layers itself, and a replay runs no Python that could change what they share."""
    if getattr(decoder.config, "layerdrop", 0) or getattr(decoder, "layerdrop", 0):
        raise quiet(Code.MODULE, "it skips layers at random")
    small, check = _small_decoder(decoder), functools.partial(_check_layer_call, has_recurrence(decoder))
    for layer in getattr(small, LAYERS):
        layer.register_forward_hook(check, with_kwargs=True)
    small(input_ids=_tokens(1), use_cache=False)


def _check_what_a_small_model_hides(decoder: Any) -> None:
    known = _MASKS | _RECURRENT if has_recurrence(decoder) else _MASKS
    if others := set(getattr(decoder.config, "layer_types", None) or ()) - known:
        raise quiet(Code.MODULE, f"it has layers of type {min(others)}, which cannot keep documents apart")
    for cls in _classes_in_layers(decoder):
        code = getattr(inspect.unwrap(cls.forward), "__code__", None)
        # It may act only beyond thousands of tokens, as Llama 4's temperature does.
        if cls.__name__.endswith(("Attention", "Layer")) and code and "arange" in names_in(code):
            raise quiet(Code.MODULE, f"its {cls.__name__} counts positions by itself")


def _give_swaps(
    small: nn.Module, decoder: nn.Module, choose: Callable[[Swap], Swap | None], *of_decoder: Swap
) -> None:
    """Each module of `small` gets what `choose` makes of the swaps of its like in `decoder`."""
    chosen = {upstream_class(module): swaps for module in decoder.modules() if (swaps := swaps_of(module))}
    for module in small.modules():
        cls = upstream_class(module)
        swaps = *filter(None, map(choose, chosen.get(cls, ()))), *(of_decoder if module is small else ())
        set_class(module, patched_class(cls, swaps))


def _agree(flattened: Tensor, expected: Tensor) -> bool:
    return bool(((flattened - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


def prove_documents_stay_apart(decoder: Any, unpad: Swap, pads_attention: bool) -> None:
    """The real tokens alone must give a padded batch's outputs. `unpad` is the swap that needs no proof."""
    if has_attention(decoder) or not has_recurrence(decoder):
        check_attention_is_one_of(("eager" if pads_attention else "sdpa",), decoder, Reader())
    _check_what_a_small_model_hides(decoder)
    small, places = _small_decoder(decoder), torch.arange(_WIDTH)
    spans = [(start, end) for start, end in _SPANS if not (pads_attention and start)]
    real = torch.stack([(start <= places) & (places < end) for start, end in spans])
    tokens = _tokens(len(spans))

    def padded() -> Tensor:
        with scoring(Scored(torch.where(real, 0, -100), shifted=True)):
            return small(input_ids=tokens, attention_mask=real.long(), use_cache=False)[0][real]

    def packed() -> Tensor:
        return small(input_ids=tokens[:1], position_ids=places[None] % _DOCUMENT, use_cache=False)[0]

    _give_swaps(small, decoder, lambda swap: swap.baseline())
    expected_padded, expected_packed = padded(), packed()
    _give_swaps(small, decoder, lambda swap: swap if swap.keeps_documents_apart else swap.baseline(), unpad)
    try:
        flattened = padded()
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise quiet(Code.MODULE, f"a small {name_of(decoder)} fails without its padding ({error})") from None
    record = record_of(small)
    if not record.tally["dropped"]:
        raise quiet(
            Code.MODULE, next((reason for *_, reason in record.fallbacks), "a small copy kept its padding")
        )
    if not _agree(flattened, expected_padded):
        raise quiet(Code.FORMULA, f"a small {name_of(decoder)} gives other outputs without its padding")
    joins = not _agree(packed(), expected_packed) or record.tally[JOINS_DOCUMENTS]
    record_of(decoder).tally[JOINS_DOCUMENTS] = joins
