"""The swap of a decoder: for each call it makes a plan, runs that, and tracks the outputs."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.fallbacks import Code, Severity, quiet
from ..graft.guard import Watched
from ..graft.libraries import transformers
from ..graft.probe import other_formula, run_probe
from ..graft.proxy import real_module
from ..graft.recognition import parts_of
from ..graft.records import note_fallback
from ..graft.swap import Forward, Recognition, Swap
from ..kernels.runtime.torch_private import is_replica, leave_checkpoints, under_dynamo
from ..swaps.decoding import running
from ..swaps.loss import gather
from ..swaps.packed_batch import CannotPack
from .call import Cache, Call
from .decoding.prefill import PREFILL
from .decoding.state import Decoding
from .graphs.modes import GraphsByMode
from .graphs.replay import Abandoned
from .graphs.state import Graphs, Phase
from .memory.budget import Budget
from .memory.passes import MemoryPass, Replan
from .modules import POOLER, has_pooler, path_to_layers
from .packing import prefixes, probe
from .packing.contents import Contents
from .packing.outputs import Outputs
from .packing.rerun import Rerun
from .packing.tokens import Tokens
from .packing.unpad import Unpad
from .plan import Plan, Switches, plan_step
from .run import run_pass
from .state import AUTO, BUDGET, GRAPHS, KERNELS, OFFLOAD, UNPAD, disable

# DataParallel's replicas run in threads, and share what the probe finds. A probe calls a decoder too.
_probing = threading.RLock()


class _NotFinite(Exception):
    """A packed pass must start again with its rows apart. In training, a NaN spoils all gradients anyway."""


def _run_padded(inner: Forward, module: Any, given: dict[str, Any]) -> Any:
    return inner(module, **given | {"return_dict": True})


def _watches_hooks(call: Call, plan: Plan, graphs: Graphs | None) -> bool:
    """The first step shows whether the program hooks recorded outputs, which a replay would hide."""
    is_first = graphs is not None and graphs.phase is Phase.WARM_UP and graphs.memory is not None
    return is_first and call.trains and call.records_outputs and GRAPHS not in plan.fallbacks


def _run(
    call: Call,
    plan: Plan,
    graphs: Graphs | None,
    memory: MemoryPass | None,
    rerun: Rerun,
    inner: Forward,
    module: Any,
) -> Any:
    packing = plan.packing
    replay = graphs.begin(call, plan.shape, plan.memory) if graphs is not None and plan.replays else None
    defers_cache = call.cache is Cache.BY_DEFAULT and (
        plan.replays or plan.manages_memory or (packing is not None and packing.packs)
    )
    given = call.given | {"use_cache": False} if defers_cache else call.given
    with contextlib.nullcontext() if replay is None else replay.pool.exclusive():
        output = run_pass(inner, module, given, packing, memory, replay)
    if graphs is not None and replay is not None:
        plan.replays = replay.has_replayed
        if replay.abandoned is not None:
            graphs.abandon(call.decoder, replay.abandoned, plan.tokens)
            plan.fallbacks[GRAPHS] = replay.abandoned
    if (
        packing is not None
        and packing.may_spread_nan
        and not call.mode.has_gradients
        and rerun.contents.can_rerun(call.mode)
        and not output[0].isfinite().all()
    ):
        raise _NotFinite
    if packing is not None and packing.tree is not None and rerun.has_drawn():
        # Noise that no setting showed. One rank cannot start again alone.
        if rerun.contents.can_rerun(call.mode):
            raise prefixes.drops_out()
        packing.refuse(prefixes.drops_out())
    output = Outputs(call, rerun, packing, plan.replays).track(output, defers_cache)
    if packing is not None and has_pooler(call.decoder):
        pooled = getattr(call.decoder, POOLER)(output.last_hidden_state)
        output = type(output)(**{**output, "pooler_output": pooled})
    return output


def _note(call: Call, tokens: Tokens | None, plan: Plan) -> None:
    history = call.state.histories[call.mode]
    history.calls += 1
    history.replayed += plan.replays
    if tokens is not None:
        history.positions += tokens.real.size
        history.padding += tokens.padding
    if plan.packing is not None and (batch := plan.packing.batch) is not None:
        history.dropped += plan.packing.tokens.dropped
        history.shared += 0 if batch.copies is None else batch.copies.shape[1]
    if not call.trains:
        return
    for switch, fallback in plan.fallbacks.items():
        has_padding = call.given.get("attention_mask") is not None if tokens is None else tokens.padding
        if switch != UNPAD or has_padding:
            note_fallback(KERNELS[switch], fallback.with_severity(Severity.QUIET))


def release_graphs(model: nn.Module) -> None:
    """Give back the memory of its graphs and its pinned memory, which `torch.cuda.empty_cache` cannot."""
    for module in model.modules():
        for part in parts_of(module):
            if isinstance(part, Decoder):
                part.release_graphs()
                part.budget.pinned = None


class Decoder:
    def __init__(self, swap: "DecoderSwap", parameters: tuple[str, ...]) -> None:
        self.swap, self.parameters, self.contents = swap, parameters, Watched(Contents)
        self.cache_name = next((name for name in transformers.CACHE if name in parameters), None)
        self.unpad = Unpad(self.contents) if swap.unpad else None
        self.graphs = GraphsByMode() if swap.cuda_graphs else None
        self.budget = Budget(swap.activation_budget, swap.offload, self.contents, self.unpad)
        self.decoding = Decoding() if swap.generate else None
        # A pass borrows the layers' settings and parameters, so threads take turns.
        self.lock = threading.RLock()

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        # Upstream has the message for a call that makes no sense.
        is_valid = isinstance(inputs, Tensor) and inputs.ndim > 1 and len(given) == len(args) + len(kwargs)
        if under_dynamo() or not is_valid or running.step is not None:
            return inner(module, *args, **kwargs)
        call = Call(real_module(module), given, inputs, self.cache_name)  # type: ignore[arg-type]
        with self.lock:
            if self.decoding is not None and self.decoding.is_generating():
                return self._prefill(call, inner, module)
            switches = self._prepare(call)
            tokens = Tokens.of(call, self.swap.share_prefixes) if self.unpad is not None else None
            upstream = functools.partial(inner, module, *args, **kwargs)
            plan, output = self._plan_and_run(call, tokens, switches, inner, module, upstream)
            _note(call, tokens, plan)
            if plan.memory is not None:
                self.budget.after_step(call, plan.memory, switches.memory)
            if switches.graphs is not None:
                was_waiting = getattr(plan.fallbacks.get(GRAPHS), "code", None) is Code.BACK_OFF
                bucket = 0 if plan.packing is None else plan.packing.bucket
                switches.graphs.after_step(plan.tokens, bucket, plan.shape, was_waiting)
        return output

    def release_graphs(self) -> None:
        for graphs in self.graphs or ():
            graphs.release()
        if self.decoding is not None:
            self.decoding.release()

    def _prefill(self, call: Call, inner: Forward, module: Any) -> Any:
        prefill = getattr(call.given.get(call.cache_name or ""), PREFILL, None)
        if prefill is None:
            return inner(module, **call.given)
        self._probe(call)
        return prefill(call, self.unpad, self.contents.last(call.decoder).drops_out(), inner, module)

    def _prepare(self, call: Call) -> Switches:
        if call.cache is not Cache.WANTED or call.trains:
            self.contents.expired()
            self._probe(call)
        if is_replica(call.decoder):
            return self._for_replica()
        graphs = None if self.graphs is None else self.graphs.of(call, self.contents.last(call.decoder))
        if graphs is not None:
            graphs.before_step(call)
        return Switches(self.unpad, graphs, self.budget, self.budget.memory_for(call))

    def _for_replica(self) -> Switches:
        """It lives for one call, and so has no graphs and no memory plan."""
        gather.install()
        copied = quiet(Code.DATA_PARALLEL, "DataParallel copies it for each call")
        for switch in (GRAPHS, BUDGET, OFFLOAD):
            if getattr(self.swap, switch) and (switch != OFFLOAD or self.swap.offload is True):
                note_fallback(KERNELS[switch], copied)
        return Switches(self.unpad, None, None)

    def _probe(self, call: Call) -> None:
        with _probing:
            if call.implementation not in call.state.probed:
                self._try_switches(call)

    def _try_switches(self, call: Call) -> None:
        """Check on a small copy that the switches change nothing.

        This runs at the first step, since no other model can be built while one is loading.
        """
        call.state.probed |= {call.implementation}
        layers = None if self.swap.known else run_probe(functools.partial(probe.check_layers, call.decoder))
        check: Any = probe.check_outputs_are_passed_on
        if not self.swap.known or probe.has_unknown_attention(call.decoder):
            only_packs = DecoderSwap(known=True, share_prefixes=False, cuda_graphs=False, generate=False)
            check = functools.partial(probe.check_packing, only_packs)
        packing = layers or (run_probe(functools.partial(check, call.decoder)) if self.swap.unpad else None)
        for switch, fallback in ((UNPAD, packing), (GRAPHS, layers), (BUDGET, layers)):
            if fallback is not None:
                disable(call.decoder, switch, fallback.with_severity(Severity.QUIET))

    def _memory_pass(self, call: Call, plan: Plan) -> MemoryPass | None:
        if plan.memory is None or not plan.manages_memory:
            return None
        return MemoryPass(plan.memory, self.budget.pool_for(call, plan.memory), self.lock)

    def _rerun(self, call: Call, plan: Plan, inner: Forward, module: Any) -> Rerun:
        def as_planned(given: dict[str, Any]) -> Any:
            return run_pass(inner, module, given, plan.packing, self._memory_pass(call, plan))

        padded = functools.partial(_run_padded, inner, module)
        return Rerun(call, self.contents.last(call.decoder), self.lock, as_planned, padded)

    def _plan_and_run(
        self, call: Call, tokens: Tokens | None, switches: Switches, inner: Forward, module: Any,
        upstream: Callable[[], Any],
    ) -> tuple[Plan, Any]:  # fmt: skip
        """The plan that ran in the end, and its output. `upstream` is the call as it was made."""
        graphs, plan = switches.graphs, plan_step(call, tokens, switches)
        if self.decoding is not None:
            self.decoding.make_room_for(plan.tokens)
        while True:
            if plan.memory is not None and self.swap.known:
                plan.memory.check_may_fit()
            for each in self.graphs or ():
                if each is not graphs or not plan.replays:
                    each.make_room_for(call, plan.tokens, plan.memory if each is graphs else None)
            rerun, abandoned, is_full, replans = None, None, False, False
            try:
                if plan.memory is not None:
                    self.budget.before_pass(call, plan.memory, plan.replays)
                if plan.changes_nothing and not _watches_hooks(call, plan, graphs):
                    return plan, upstream()
                rerun = self._rerun(call, plan, inner, module)
                output = _run(call, plan, graphs, self._memory_pass(call, plan), rerun, inner, module)
                return plan, output.to_tuple() if call.setting("return_dict") is False else output
            except _NotFinite:
                plan = dataclasses.replace(plan, packing=None, replays=False)
            except CannotPack as cause:
                assert plan.packing is not None
                plan.packing.refuse(cause)
                replans = True
            except Replan:
                replans = True
            except Abandoned as cause:
                abandoned = cause.fallback
            except torch.OutOfMemoryError as error:
                leave_checkpoints(error)
                if plan.memory is None or not self.budget.tries_leaner(call, plan.memory):
                    raise
                if not plan.memory.plan.fits and plan.manages_memory:
                    raise plan.memory.out_of_memory() from error
                is_full = replans = True
            # Outside the handler, whose traceback holds the graphs and the activations.
            if is_full:
                self.release_graphs()
            if replans:
                plan = plan_step(call, tokens, switches)
            if graphs is not None and abandoned is not None:
                graphs.abandon(call.decoder, abandoned, plan.tokens)
                plan = dataclasses.replace(
                    plan, replays=False, fallbacks=plan.fallbacks | {GRAPHS: abandoned}
                )
            if rerun is not None:
                rerun.restore_random_state()


@dataclass(frozen=True)
class DecoderSwap(Swap):
    """It serves the switches that span the layers. `step/report.py` describes each."""

    kernel = "whole steps"

    # True if a table vouches for the decoder. Otherwise its first step tries the switches on a small one.
    known: bool = False
    unpad: bool = True
    share_prefixes: bool = True
    cuda_graphs: bool = True
    activation_budget: float | str = 0.0
    offload: bool | str = AUTO
    generate: bool = True

    @property
    def switches(self) -> list[str]:
        return [switch for switch in KERNELS if getattr(self, switch)]

    @property
    def switch(self) -> str:  # type: ignore[override]
        return self.switches[0]

    def configured(self, switches: Mapping[str, Any]) -> Swap | None:
        swap = dataclasses.replace(self, **{switch: switches[switch] for switch in KERNELS})
        # Only a packed batch can share, and generation gains by its graphs.
        swap = dataclasses.replace(
            swap,
            share_prefixes=swap.share_prefixes and swap.unpad,
            generate=swap.generate and swap.cuda_graphs,
        )
        return swap if swap.switches else None

    def recognise(self, module: nn.Module, found: Recognition) -> Decoder:
        return Decoder(self, found.parameters)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if path_to_layers(module) is None:
            raise other_formula("it has no list of layers")
