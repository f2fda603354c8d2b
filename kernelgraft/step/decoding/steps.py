"""A model's decoding step on inputs at fixed addresses, and its graph for each count of rows."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...graft.fallbacks import Code, Unsupported, quiet, warning
from ...graft.libraries import generation, transformers
from ...kernels.ops.attention.paged import Cursor, Pages
from ...kernels.runtime.torch_private import tree_leaves, tree_map_only
from ...swaps import decoding
from ...swaps.packed_batch import CannotPack
from ..graphs import capture

# They have a value for each row's new token, with the rows in their last dimension but one.
BY_TOKEN = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# A capture costs about two steps.
STEPS_TO_PAY = 4


class _Unread(Tensor):
    """Takes the place of an argument that only the prefill should read, such as the sizes of images."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise quiet(Code.ARGUMENT, "its decoding steps read more than their tokens and positions")


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None)


def _settings(inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are the same in each step."""
    ours = *_by_token(inputs), *transformers.CACHE, "attention_mask"
    return {name: x if _is_plain(x) else ... for name, x in inputs.items() if name not in ours}


def _by_token(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """Older releases hand on the types of all tokens, which no step reads."""
    return {name: x for name in BY_TOKEN if (x := inputs.get(name)) is not None and x.shape[-1] == 1}


def _other_fields(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}


def states_in(cache: Any) -> list[Tensor]:
    """The recurrences' states, with a row each, and their counts of tokens. Each is updated in place."""
    fields = [_other_fields(layer) for layer in cache.layers if generation.has_states(layer)]
    return [x for x in tree_leaves(fields) if isinstance(x, Tensor)]


def signature(inputs: dict[str, Any], cache: Any) -> Hashable:
    """Equal for calls that can share their steps."""
    by_token = [(name, x.shape[:-2], x.dtype) for name, x in _by_token(inputs).items()]
    states = [(x.shape[1:], x.dtype) for x in states_in(cache)]
    return repr((by_token, _settings(inputs), states, list(map(generation.has_keys, cache.layers))))


def _pages_of(config: Any, cache: Any, device: torch.device) -> dict[int, Pages]:
    """A program's own cache may keep more than the masks show, so the windows come from the config."""
    windows, found = list(map(generation.window_of, generation.new_cache(config).layers)), {}
    layer_types = getattr(config, "layer_types", None)
    for index, layer in enumerate(cache.layers):
        if generation.has_keys(layer):
            window = windows[index] if windows else 0
            if generation.window_of(layer) not in (0, window):
                raise quiet(Code.CACHE, "its cache has other windows than its config")
            is_chunked = window and layer_types and layer_types[index] == "chunked_attention"
            addresses = torch.zeros(4, dtype=torch.int64, device=device)
            found[index] = Pages(addresses, chunk=window) if is_chunked else Pages(addresses, window)
    return found


def _update(pages: Pages, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Attention stores them, in the launch in which it reads the others."""
    assert decoding.running.step is not None
    decoding.running.step.updates.append((keys, values, pages))
    return keys, values


def _no_mask(*args: Any, **kwargs: Any) -> None:
    raise quiet(Code.MASK, "it builds masks of its own while it decodes")


class Steps:
    """For calls of up to `size` rows, like that whose prefill has left `cache` and these next `inputs`.

    A graph of fewer rows works on the first rows of the same tensors.
    """

    def __init__(self, config: Any, inputs: dict[str, Any], cache: Any, size: int, weight: Tensor) -> None:
        self.size, device = size, weight.device
        self.settings = {
            name: torch.empty(0).as_subclass(_Unread) if x is ... else x
            for name, x in _settings(inputs).items()
        }
        self.cache_name = next(name for name in transformers.CACHE if inputs.get(name) is not None)
        self.inputs = {
            name: x.new_zeros((*x.shape[:-2], size, 1), device=device)
            for name, x in _by_token(inputs).items()
        }
        numbers = functools.partial(torch.zeros, dtype=torch.int32, device=device)
        self.cursor = Cursor(numbers(size) - 1, numbers(size), numbers(()))
        self.mask = torch.zeros(
            (size, 1, 1, 1), dtype=weight.dtype if weight.is_floating_point() else None, device=device
        )
        self.pages = _pages_of(config, cache, device)
        self.cache = self._with_states(cache, lambda x: x.new_zeros((size, *x.shape[1:]) if x.ndim else ()))
        for index, pages in self.pages.items():
            vars(self.cache.layers[index]).update(
                keys=None, values=None, update=functools.partial(_update, pages), get_mask_sizes=_no_mask,
                get_seq_length=self.cursor.column.long,
            )  # fmt: skip
        self.states = states_in(self.cache)
        self.graphs: dict[int, tuple[capture.Graph, Tensor]] = {}
        # By count of rows: the steps that ran in Python, and those that a graph of so few would have served.
        self.runs: Counter[int] = Counter()
        self.wanted: Counter[int] = Counter()
        # Those for which a step has been watched for host syncs.
        self.watched: set[int] = set()
        # Why no graph can be captured.
        self.fallback: Unsupported | None = None

    @staticmethod
    def _with_states(cache: Any, change: Callable[[Tensor], Tensor]) -> Any:
        own = copy.copy(cache)
        own.layers = list(map(copy.copy, cache.layers))
        for layer in filter(generation.has_states, own.layers):
            vars(layer).update(tree_map_only(Tensor, change, _other_fields(layer)))
        return own

    @property
    def state_bytes(self) -> int:
        return sum(x.nbytes for x in self.states)

    def load(
        self, inputs: dict[str, Any], cache: Any, firsts: Tensor, column: int, order: Tensor | None
    ) -> None:
        """Start a call. The rows beyond its own have ended. `order` has the row in `cache` for each."""
        rows = len(firsts)
        for name, x in self.inputs.items():
            x.zero_()[..., :rows, :] = inputs[name]
        for own, x in zip(self.states, states_in(cache), strict=True):
            if x.ndim:
                own[rows:] = 0
                own[:rows] = x if order is None else x[order]
            else:
                own.copy_(x)
        self.cursor.firsts[:rows] = firsts
        self.cursor.column.fill_(column)

    def give_back(self, cache: Any) -> None:
        for own, x in zip(self.states, states_in(cache), strict=True):
            x.copy_(own[: len(x)] if x.ndim else own)

    def gather(self, rows: Tensor) -> None:
        """Move these rows to the front."""
        for x in (self.cursor.firsts, *(x.movedim(-2, 0) for x in self.inputs.values()), *self.states):
            if x.ndim:
                x[: len(rows)] = x[rows]

    def run(self, model: Any, size: int) -> Tensor:
        """One step of the first `size` rows. Returns their logits."""
        rows, firsts, column = self.cursor
        inputs = {name: x[..., :size, :] for name, x in self.inputs.items()}
        cache = self._with_states(self.cache, lambda x: x[:size] if x.ndim else x)
        step = decoding.DecodingStep(Cursor(rows[:size], firsts[:size], column), self.mask[:size])
        given = inputs | self.settings | {self.cache_name: cache, "attention_mask": step.mask}
        states, decoding.running.step = states_in(cache), step
        try:
            logits = model(**given, return_dict=True)[0][:, -1:]
        finally:
            decoding.running.step = None
        if list(map(id, states)) != list(map(id, states_in(cache))):
            raise quiet(Code.CACHE, "its recurrence does not update its state in place")
        column += 1
        if "position_ids" in inputs:
            inputs["position_ids"] += 1
        return logits

    def warm_up(self, model: Any, size: int) -> None:
        """Run a step on rows that have ended. Raises `Unsupported` if the model cannot decode in this way."""
        try:
            self.run(model, size)
        except CannotPack as cause:
            raise quiet(cause.code, cause.reason) from None
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise quiet(Code.MODULE, f"it fails on a paged cache ({type(error).__name__}: {error})") from None

    def run_or_capture(
        self, model: Any, size: int, remaining: int, pool: Callable[[], capture.Pool]
    ) -> Tensor | None:
        """Run a step that has no graph, and return its logits; or capture one, if that is likely to pay."""
        self.runs[size] += 1
        if self.fallback is not None or max(remaining, self.runs[size] / 2) < STEPS_TO_PAY:
            return self.run(model, size)
        if size not in self.watched:
            with pool().watching_for_syncs() as syncs:
                logits = self.run(model, size)
            self.watched.add(size)
            if syncs:
                self.fallback = quiet(Code.HOST_SYNC, f"its step forces a host sync, at {syncs[0]}")
            return logits
        try:
            with _clearing_cached_casts(), pool().capturing(0) as graph:
                logits = self.run(model, size)
        except RuntimeError as error:
            code = Code.MEMORY if isinstance(error, torch.OutOfMemoryError) else Code.CAPTURE_FAILED
            self.fallback = warning(code, f"its step could not be captured ({error})")
        else:
            self.graphs[size] = graph, logits
            return None
        return self.run(model, size)


@contextlib.contextmanager
def _clearing_cached_casts() -> Iterator[None]:
    """Empty autocast's cache before and after: a graph must cast the live weights, for itself alone.

    Turning the cache off would not do, since Accelerate's autocast around the model turns it on again.
    """
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
