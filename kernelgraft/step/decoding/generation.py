"""One call of `generate`, from the point at which Transformers would start its loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...graft.libraries import generation, transformers
from ...graft.probe import run_probe
from ...graft.records import note_fallback
from ...kernels.runtime.device import Later, autocast_dtype
from ..call import any_weight
from ..decoder import Decoder
from ..graphs.modes import MOST_KINDS
from ..state import GENERATE, KERNELS, disable, state_of
from . import survey
from .cache import PagedCache
from .prefill import Prefill
from .probe import check_decoding
from .rows import Rows, size_for
from .state import Decoding, Kind
from .steps import Steps, signature, states_in

# Until calls have been allowed so many tokens in all, they would not repay the model's checks and a capture.
FEWEST_TOKENS = 8
# What a prompt's token takes at most, for each element of a hidden state: in each layer, and besides.
LAYER_BYTES, PASSING_BYTES = 4, 64


class _Criteria(list[Any]):
    """Stopping criteria, which are the first to see each new token, and so start the next step."""

    def __init__(self, criteria: Any, rows: Rows, longest: float, ends_rows: bool) -> None:
        super().__init__(criteria)
        self.criteria, self.max_length = criteria, criteria.max_length
        self.rows, self.longest, self.ends_rows = rows, longest, ends_rows
        self.ended: Later | None = None

    def __call__(self, sequences: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The loop has waited for the last token's flags. Waiting for this one's would leave the GPU idle.
        if self.ended is not None:
            self.rows.end(self.ended.get().numpy())
        if self.rows.remaining > 0 and self.rows.column < self.longest:
            self.rows.start(sequences)
        ended = self.criteria(sequences, *args, **kwargs)
        self.ended = Later(ended) if self.ends_rows else None
        return ended


class Generation:
    """`kwargs` are the arguments of Transformers' loop, and `part` is that of the model's `decoder`."""

    def __init__(
        self, model: Any, decoder: Any, part: Decoder, input_ids: Tensor, kwargs: dict[str, Any]
    ) -> None:
        assert part.decoding is not None
        self.model, self.decoder, self.part = model, decoder, part
        self.input_ids, self.kwargs = input_ids, kwargs
        self.decoding: Decoding = part.decoding
        self.config, self.weight = kwargs["generation_config"], any_weight(decoder)
        self.for_model = {name: x for name, x in kwargs.items() if name not in generation.LOOP_ARGUMENTS}
        self.cache_name = next((name for name in transformers.CACHE if name in kwargs), "")
        self.cache: Any = kwargs.get(self.cache_name)
        self.returns_cache = bool(
            self.config.return_dict_in_generate or self.cache not in generation.own_caches
        )
        embeddings = kwargs.get("inputs_embeds")
        self.width = (input_ids if embeddings is None else embeddings).shape[1]
        self.allowed = self.config.max_length - input_ids.shape[1]
        # The outputs of a prefill that has filled the call's own cache.
        self.prefilled: Any = None

    def _checked(self) -> Kind:
        decoder, state = self.decoder, state_of(self.decoder)
        state.check_enabled(GENERATE)
        survey.check_call(decoder, self.config, self.kwargs, self.width + self.allowed)
        if self.kwargs.get("synced_gpus") and (self.returns_cache or self.config.num_beams > 1):
            raise quiet(Code.ARGUMENT, "its ranks decode in step, with beams or a cache that is returned")
        self.decoding.allowed += self.allowed
        if self.decoding.allowed < FEWEST_TOKENS:
            raise quiet(Code.SHORT_CALL, "too few tokens have been asked for to repay a capture")
        self.part.contents.expired()
        modes = repr(self.part.contents.last(decoder).modes.read())
        kind = self.decoding.kind((id(self.model), modes), survey.check_model)
        kind.checked.last(self.model)
        if not self.part.swap.known and GENERATE not in state.probed:
            state.probed |= {GENERATE}
            if fallback := run_probe(functools.partial(check_decoding, decoder, self.cache_name)):
                disable(decoder, GENERATE, fallback.with_severity(Severity.QUIET))
                state.check_enabled(GENERATE)
        return kind

    def _make_room(self, size: int) -> None:
        for graphs in self.part.graphs or ():
            graphs.make_room(size)

    def _steps(self, kind: Kind, inputs: dict[str, Any], cache: Any) -> Steps:
        key, size = (signature(inputs, cache), autocast_dtype(self.weight)), size_for(len(self.input_ids))
        if key not in kind.steps or getattr(kind.steps[key], "size", size) < size:
            kind.steps.pop(key, None)
            if len(kind.steps) >= MOST_KINDS:
                kind.steps.clear()
            self._make_room(size * sum(x[0].nbytes for x in states_in(cache) if x.ndim))
            try:
                with torch.inference_mode(False), torch.no_grad():
                    new = Steps(self.decoder.config, inputs, cache, size, self.weight)
                    new.warm_up(self.model, size)
            except Unsupported as cause:
                kind.steps[key] = cause.copy()
                raise
            kind.steps[key] = new
        if isinstance(steps := kind.steps[key], Unsupported):
            raise steps.copy()
        return steps

    def start(self) -> tuple[Tensor, Rows]:
        """Run the prefill, and return its logits. Raises `Unsupported` if Transformers must decode."""
        kind, count, text = self._checked(), len(self.input_ids), self.decoder.config
        survey.first_columns(self.for_model.get("attention_mask"), count)
        token_bytes = text.hidden_size * (LAYER_BYTES * text.num_hidden_layers + PASSING_BYTES)
        self._make_room(count * self.width * token_bytes)
        # A cache that the program gets must have the padding's keys and values too.
        is_packed = kind.packs and not self.returns_cache and self.config.prefill_chunk_size is None
        prefill = Prefill(self.cache, self.part.swap.share_prefixes) if is_packed else None
        given = self.for_model | {self.cache_name: self.cache if prefill is None else prefill.cache}
        outputs = generation.prefill(self.model, self.input_ids, self.config, given)
        self.prefilled = None if is_packed else outputs
        sequences = torch.cat((self.input_ids, self.input_ids.new_zeros(count, 1)), 1)
        try:
            rows = self._rows(kind, generation.next_inputs(self.model, outputs, sequences, given), prefill)
        except Unsupported:
            kind.packs = False
            raise
        return outputs.logits, rows

    def _rows(self, kind: Kind, inputs: dict[str, Any], prefill: Prefill | None) -> Rows:
        """Take over the prefill's cache. `inputs` are what Transformers would give the first step."""
        count, device = len(self.input_ids), self.weight.device
        cache, sources = (self.cache, None) if prefill is None else (prefill.cache, prefill.sources)
        column = survey.check_first_step(inputs, cache, sources, prefill is not None)
        firsts = torch.from_numpy(survey.first_columns(inputs.get("attention_mask"), count))
        steps = self._steps(kind, inputs, cache)
        order = None if prefill is None else torch.from_numpy(prefill.order).to(device)
        steps.load(inputs, cache, firsts, column, order)
        paged = PagedCache(cache, steps.pages, column, sources, self._make_room)
        if prefill is not None:
            cache.layers.clear()
            state_of(self.decoder).prefilled += int(prefill.tokens)
            if prefill.fallback is not None and firsts.any():
                self.note(prefill.fallback)
        pool = functools.partial(self.decoding.pool, self.decoder, device)
        return Rows(self.model, steps, paged, count, self.allowed - 1, pool)

    def note(self, fallback: Unsupported) -> None:
        note_fallback(KERNELS[GENERATE], fallback, self.decoder)

    def _criteria(self, rows: Rows) -> _Criteria:
        criteria = self.kwargs["stopping_criteria"]
        others = *criteria, *self.kwargs["logits_processor"]
        # Otherwise someone may read the logits of a row that has ended, or its tokens go on.
        ends_rows = (
            not self.returns_cache
            and any(hasattr(each, "eos_token_id") for each in criteria)
            and all(type(each).__module__.startswith(generation.HOME) for each in others)
        )
        # A step that is started in vain must not look beyond the positions, nor advance a state that is read.
        longest = getattr(self.decoder.config, "max_position_embeddings", None) or math.inf
        return _Criteria(
            criteria, rows, 0 if self.returns_cache and rows.steps.states else longest, ends_rows
        )

    def decode(self, loop: Callable[..., Any], first: Tensor, rows: Rows, has_beams: bool) -> Any:
        def step(sequences: Tensor) -> Tensor:
            # Under `synced_gpus` a rank that has ended is still called, and its logits are dropped.
            has_ended = not rows.remaining or sequences.shape[1] <= self.input_ids.shape[1] + rows.made
            return first if has_ended and self.kwargs.get("synced_gpus") else rows.advance(sequences)

        model = generation.with_steps(self.model, first, step, rows.reorder)
        own = {} if has_beams else {"stopping_criteria": self._criteria(rows)}
        state, steps = state_of(self.decoder), rows.steps
        try:
            output = loop(model, self.input_ids, **self.kwargs | own)
        finally:
            rows.wait()
            if self.returns_cache:
                rows.cache.give_back(rows.column)
                steps.give_back(self.cache)
            for pages in steps.pages.values():
                pages.tensors = ()
            state.decoded += rows.made
            state.decoded_by_graphs += rows.replayed
        if steps.fallback is not None:
            self.note(steps.fallback)
        return output


def run_loop(
    name: str,
    upstream: type,
    model: Any,
    decoder: nn.Module,
    part: Decoder,
    input_ids: Tensor,
    kwargs: dict[str, Any],
) -> Any:
    """Run Transformers' loop of this `name`, around our steps if we can."""
    loop, call = getattr(upstream, name), Generation(model, decoder, part, input_ids, kwargs)
    if name == generation.ASSISTED:
        call.note(quiet(Code.ARGUMENT, "it checks an assistant's tokens, several at a time"))
        return loop(model, input_ids, **kwargs)
    if call.decoding.is_generating() or generation.has_own_loops(upstream):
        call.note(quiet(Code.REPLACED, "its loop is not Transformers' own, or runs inside another"))
        return loop(model, input_ids, **kwargs)
    with call.decoding.generating():
        try:
            first, rows = call.start()
        except Unsupported as fallback:
            call.note(fallback)
        else:
            return call.decode(loop, first, rows, name == generation.BEAM_SEARCH)
    return loop(
        model if call.prefilled is None else generation.with_prefill(model, call.prefilled),
        input_ids,
        **kwargs,
    )
