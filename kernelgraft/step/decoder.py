"""The swaps of a decoder. Its forward runs on a proxy, whose layers are flattened, kept or replayed."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..graft.classes import swaps_of
from ..graft.code import UpstreamCode
from ..graft.fallbacks import Code, Severity, Unsupported, quiet
from ..graft.guard import Reader
from ..graft.libraries import transformers
from ..graft.probe import WIDTH, built_otherwise, noise, probe_copy, run_probe
from ..graft.proxy import Proxy, real_module
from ..graft.recognition import Recognition
from ..graft.records import note_fallback, record_of
from ..graft.swap import Forward, Swap
from ..kernels.runtime.torch_private import children_of, is_replica, under_dynamo
from .call import Cache, Call, check_not_stopped, stop
from .graphs import state as graphs
from .graphs import survey as replayable
from .graphs.replay import Abandoned, Replay
from .graphs.state import Graphs
from .memory import budget
from .memory.budget import Budget, Spending
from .modules import LAYERS
from .packing import probe as proof
from .packing import unpad
from .packing.layers import FlatBatch
from .packing.masks import UnknownMask
from .packing.unpad import JOINS_DOCUMENTS, Unpad

T = TypeVar("T")
TRIED, PROVEN = "tried", "proven"
REPLICA = "DataParallel copies the model for each call; launch with torchrun or accelerate, to use DDP"
_KERNELS = unpad.KERNEL, graphs.KERNEL, budget.KERNEL


def _unless_hindered(kernel: str, counts: bool, decide: Callable[..., T], *args: Any) -> T | None:
    try:
        return decide(*args)
    except Unsupported as fallback:
        if counts:
            note_fallback(kernel, fallback)
        return None


@dataclass
class _Pass:
    """What happens to the layers in one forward pass."""

    flat: FlatBatch | None
    spending: Spending | None
    replay: Replay | None
    # The layers that have attention, by index.
    attending: set[int]

    def call_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recompute = transformers.is_checkpointed(layer)
        if recompute and self.spending is not None:
            recompute = not self.spending.keeps(index, layer, args, kwargs)
        if self.replay is not None:
            return self.replay.call_layer(index, recompute, args, kwargs)
        if recompute:
            return layer(*args, **kwargs)
        with transformers.without_checkpointing(layer):
            return layer(*args, **kwargs)

    def run(self, inner: Forward, module: Any, given: dict[str, Any]) -> Any:
        layers, own = [], {}
        for index, layer in enumerate(getattr(module, LAYERS)):
            call = functools.partial(self.call_layer, index, layer)
            if self.flat is not None:
                call = functools.partial(self.flat.call_layer, call, index in self.attending)
            layers.append(Proxy(layer, call))
        if self.flat is not None:
            own["config"] = self.flat.masks.config()
            if self.flat.masks.padding is not None:
                given = given | {"attention_mask": self.flat.masks.padding}
        output = inner(Proxy(module, **{LAYERS: layers}, **own), **given | {"return_dict": True})
        if self.replay is not None:
            self.replay.finish()
        if self.flat is not None:
            self.flat.pad_outputs(output)
        return output


class Decoder:
    def __init__(self, swaps: list[Swap], parameters: tuple[str, ...]) -> None:
        self.parameters, self.lock = parameters, threading.RLock()
        self.needs_proof = not all(getattr(swap, "known", False) for swap in swaps)
        self.unpad = next((Unpad(s.pads_attention) for s in swaps if isinstance(s, UnpadSwap)), None)
        self.graphs = next((Graphs() for s in swaps if isinstance(s, GraphsSwap)), None)
        self.budget = next((Budget(s.gib) for s in swaps if isinstance(s, ActivationBudgetSwap)), None)

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        # Upstream has the message for a call that makes no sense.
        if (
            under_dynamo()
            or not isinstance(inputs, Tensor)
            or inputs.ndim < 2
            or len(given) < len(args) + len(kwargs)
        ):
            return inner(module, *args, **kwargs)
        call = Call(real_module(module), given, inputs)
        if is_replica(call.decoder):
            for kernel in _KERNELS:
                note_fallback(kernel, quiet(Code.DATA_PARALLEL, REPLICA))
            return inner(module, *args, **kwargs)
        # A pass borrows the layers' settings and parameters, and the graphs' buffers.
        with self.lock:
            try:
                return self._call(call, inner, module, args, kwargs)
            except UnknownMask as unknown:
                if given.get("attention_mask") is None and not record_of(call.decoder).tally[JOINS_DOCUMENTS]:
                    record_of(call.decoder).tally[JOINS_DOCUMENTS] = 1
                else:
                    stop(call.decoder, unpad.KERNEL, "dropping the padding", quiet(Code.MASK, str(unknown)))
            return self._call(call, inner, module, args, kwargs)

    def _call(self, call: Call, inner: Forward, module: Any, args: Any, kwargs: Any) -> Any:
        given = call.given
        if self.needs_proof and not self._is_proven(call):
            return inner(module, *args, **kwargs)
        plan = self._plan(call)
        if plan.flat is None and plan.replay is None and plan.spending is None:
            return inner(module, *args, **kwargs)
        late = call.cache is Cache.BY_DEFAULT and not (plan.flat is None and plan.replay is None)
        output = self._run(plan, inner, module, call, given | {"use_cache": False} if late else given)
        if plan.flat is not None:
            positions = call.shape[0] * call.shape[1]
            record_of(call.decoder).tally.update(
                positions=positions, dropped=positions - plan.flat.layout.real
            )
        if late:
            # Importing Transformers takes seconds, which `import kernelgraft` must not.
            from .packing.lazy_cache import with_late_cache

            output = with_late_cache(output, call, self.parameters)
        return output.to_tuple() if call.setting("return_dict") is False else output

    def _prove(self, decoder: nn.Module) -> None:
        """Not while patching: a model may then be loading, and no other can be built."""
        record = record_of(decoder)
        record.tally[TRIED] = 1
        if fallback := run_probe(functools.partial(proof.prove_layers_stand_alone, decoder)):
            record.ended |= dict.fromkeys(_KERNELS, fallback.with_severity(Severity.QUIET))
            return
        record.tally[PROVEN] = 1
        if self.unpad is not None:
            pads = self.unpad.pads_attention
            prove = functools.partial(proof.prove_documents_stay_apart, decoder, UnpadSwap(True, pads), pads)
            if fallback := run_probe(prove):
                record.ended[unpad.KERNEL] = fallback.with_severity(Severity.QUIET)

    def _is_proven(self, call: Call) -> bool:
        tally = record_of(call.decoder).tally
        if not tally[TRIED] and call.cache is not Cache.WANTED:
            self._prove(call.decoder)
        return bool(tally[PROVEN])

    def _plan(self, call: Call) -> _Pass:
        trains, flat, spending, replay = call.trains, None, None, None
        up_to = 0
        if self.graphs is not None and trains and graphs.has_graphs(call.decoder):
            up_to = _unless_hindered(graphs.KERNEL, True, self.graphs.replays_up_to, call) or 0
        if self.unpad is not None:
            counts = trains and call.given.get("attention_mask") is not None
            flat = _unless_hindered(unpad.KERNEL, counts, self.unpad.flatten, call, up_to)
        if self.budget is not None and trains:
            spending = _unless_hindered(budget.KERNEL, True, self.budget.for_step, call.decoder)
        if self.graphs is not None:
            if up_to:
                replay = _unless_hindered(graphs.KERNEL, True, self.graphs.begin, call, flat, up_to)
            if replay is None:
                self.graphs.make_room_for(call, _tokens(call, flat))
            if trains:
                self.graphs.note_step(_tokens(call, flat))
        attending = (
            set() if flat is None or self.unpad is None else self.unpad.mixers.last(call.decoder).attending
        )
        return _Pass(flat, spending, replay, attending)

    def _run(self, plan: _Pass, inner: Forward, module: Any, call: Call, given: dict[str, Any]) -> Any:
        if plan.replay is None or self.graphs is None:
            return plan.run(inner, module, given)
        generator = plan.replay.recordings.pool.generator
        random_state = generator.get_state()
        try:
            with plan.replay.recordings.pool.exclusive():
                output = plan.run(inner, module, given)
        except Abandoned as abandoned:
            # Without its traceback, which holds the graphs.
            cause = abandoned.with_traceback(None)
            cause.__cause__ = cause.__context__ = None
        else:
            record_of(call.decoder).tally["replayed"] += 1
            return output
        plan.replay = None
        self.graphs.abandon(call.decoder, cause, _tokens(call, plan.flat))
        generator.set_state(random_state)
        if plan.flat is not None:
            plan.flat.begun = False
        if plan.spending is not None and self.budget is not None:
            plan.spending = self.budget.for_step(call.decoder)
        return plan.run(inner, module, given)


def _tokens(call: Call, flat: FlatBatch | None) -> int:
    return call.shape[0] * call.shape[1] if flat is None else flat.size


@dataclass(frozen=True)
class _DecoderSwap(Swap):
    """The first of a decoder's swaps makes one part for them all."""

    compiles = False
    displaces_hub = False
    demanded_by_strict = False

    # True if a table vouches for the decoder. Otherwise its first step tries the switches on a small one.
    known: bool = False

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def recognise(self, module: nn.Module, found: Recognition) -> Decoder | None:
        swaps: list[Swap] = [swap for swap in found.swaps if isinstance(swap, _DecoderSwap)]
        return Decoder(swaps, found.parameters) if swaps[0] is self else None

    def fallback_for_call(self, fallback: Unsupported, module: nn.Module, given: Mapping[str, Any]) -> None:
        """What hinders a decoder hinders its layers, which warn of it."""

    def check(self, module: nn.Module) -> None:
        """Raise if no step would use this swap."""

    def bypass(self, module: nn.Module) -> Unsupported | None:
        try:
            check_not_stopped(module, self.kernel)
            self.check(module)
        except Unsupported as fallback:
            return fallback.copy()
        return None

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if LAYERS not in children_of(module):
            raise built_otherwise(f"it has no {LAYERS}")


class _Unchanged(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


@dataclass(frozen=True)
class UnpadSwap(_DecoderSwap):
    switch = "unpad"
    kernel = unpad.KERNEL

    pads_attention: bool = False

    def check(self, module: nn.Module) -> None:
        unpad.survey(module, Reader(), self.pads_attention)

    def detail(self, module: nn.Module) -> str:
        waits = not self.known and not record_of(module).tally[TRIED]
        return "if a probe at the first step agrees" if waits else unpad.describe(module)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """The decoder must hand each layer the last one's output."""
        super().probe(module, upstream)
        if self.pads_attention or not self.known:
            return
        x, mask, calls = noise(2, 4, WIDTH), torch.ones(2, 4, dtype=torch.bool), []

        def layer(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(len(args) == 1)
            return args[0][:1] + 1

        small = probe_copy(module, children={name: _Unchanged() for name in children_of(module)})
        layers = [Proxy(real, layer) for real in getattr(module, LAYERS)]
        plain = dict.fromkeys((*transformers.RECORDED, "use_cache"), False)
        output = upstream(Proxy(small, **{LAYERS: layers}), inputs_embeds=x, attention_mask=mask, **plain)
        if not (calls and all(calls) and torch.allclose(output[0], x[:1] + len(calls), atol=1e-3)):
            raise Unsupported(Code.FORMULA, "it does more between its layers than to pass their outputs on")


@dataclass(frozen=True)
class GraphsSwap(_DecoderSwap):
    switch = "cuda_graphs"
    kernel = graphs.KERNEL

    def has_work(self, module: nn.Module) -> bool:
        return graphs.has_graphs(module)

    def check(self, module: nn.Module) -> None:
        replayable.survey(module, Reader())

    def detail(self, module: nn.Module) -> str:
        return graphs.describe(module)


def _budget_of(module: nn.Module) -> float:
    return sum(swap.gib for swap in swaps_of(module) if isinstance(swap, ActivationBudgetSwap))


@dataclass(frozen=True)
class ActivationBudgetSwap(_DecoderSwap):
    switch = "activation_budget"
    kernel = budget.KERNEL

    gib: float = 0.0

    def has_work(self, module: nn.Module) -> bool:
        return bool(_budget_of(module))

    def check(self, module: nn.Module) -> None:
        budget.survey(module, Reader())

    def detail(self, module: nn.Module) -> str:
        return f"up to {_budget_of(module):g} GiB"
