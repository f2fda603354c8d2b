"""Run a patched module: recognise its parts once, and reuse them for as long as their guard holds."""

import functools
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..kernels.runtime.torch_private import saved_tensor_hooks, transform_in_use
from .code import UpstreamCode
from .fallbacks import Code, Unsupported, warning
from .guard import Guard, Reader
from .records import note_fallback, running
from .swap import Forward, KernelSwap, Part, Recognition, Swap

# Where a module keeps its recognition. A table beside the model could keep the model alive: through its
# children's hooks, a recognition may refer back to it.
KEPT = "_kernelgraft_recognition"


class Graft:
    """A class of upstream's, its swaps from the outside in, and the code that they rely on."""

    def __init__(self, upstream: type[nn.Module], swaps: Sequence[Swap]) -> None:
        self.upstream, self.swaps, self.original = upstream, tuple(swaps), upstream.forward
        self.parameters = tuple(inspect.signature(self.original).parameters)[1:]
        self.codes = [UpstreamCode(upstream) for _ in swaps]
        for swap, code in zip(swaps, self.codes, strict=True):
            swap.relies_on(self.original, code)
        self._clones: dict[tuple[int, ...], Forward] = {}
        # Dynamo cannot make a clone while it traces.
        self.compiled = self.rebound(tuple(i for i, swap in enumerate(swaps) if swap.compiles))

    def rebound(self, positions: tuple[int, ...]) -> Forward:
        """Upstream's forward with the helpers of the swaps at `positions`."""
        if positions not in self._clones:
            forward = self.original
            for position in positions:
                forward = self.swaps[position].rebound(forward)
            self._clones[positions] = forward
        return self._clones[positions]

    def current_swaps(self, module: nn.Module) -> tuple[Swap, ...]:
        """The swaps whose code nobody has replaced since they were probed."""
        pairs = zip(self.swaps, self.codes, strict=True)
        return tuple(swap for swap, code in pairs if code.fallback(module, Reader()) is None)

    def upstream_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call the forward that upstream's class has now, which may be someone's replacement."""
        for swap in self.swaps:
            for name in swap.own_keywords:
                kwargs.pop(name, None)
        return self.upstream.forward(module, *args, **kwargs)

    def recognise(
        self, module: nn.Module, reader: Reader, compiling: bool = False, only: Swap | None = None
    ) -> Recognition:
        """Find what runs for `module` now. With `only`, the guard is spared what the other swaps read."""
        found = Recognition(reader, self.swaps, self.parameters, self.upstream_forward)
        transform = None if compiling else reader.result(transform_in_use)
        positions, wanted = [], 0
        for position, swap in enumerate(self.swaps):
            if (compiling and not swap.compiles) or (only is not None and swap is not only):
                continue
            wanted += 1
            code = self.codes[position]
            try:
                if transform is not None:
                    reason = f"{transform} cannot follow a Triton kernel"
                    raise warning(Code.TRACED, reason)
                fallback = code.fallback(module, reader)
                if fallback is not None:
                    raise fallback
                found.parts.append((swap, swap.recognise(module, found)))
            except Unsupported as fallback:
                if not compiling:
                    found.add_fallback(swap, fallback)
            else:
                positions.append(position)
                if code.reads_keywords:
                    found.keyword_readers.append((swap, code))

        for swap, why in found.fallbacks:
            if isinstance(swap, KernelSwap) and swap.has_work(module):
                found.reported.append((swap, why))
        if positions and (not compiling or len(positions) == wanted):
            found.forward = self.compiled if compiling else self.rebound(tuple(positions))
            for _, part in reversed(found.parts):
                if part is not None:
                    found.forward = functools.partial(part, found.forward)
        return found

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.recognise(module, Reader(), compiling=True).forward(module, *args, **kwargs)
        found = self.recognition(module)
        outer, running.module = running.module, module
        try:
            for swap, reported in found.reported:
                given = dict(zip(self.parameters, args, strict=False)) | kwargs
                if fallback := swap.fallback_for_call(reported, module, given):
                    note_fallback(swap.kernel, fallback)
            for reading, code in found.keyword_readers:
                if fallback := code.keyword_fallback(kwargs, self.parameters):
                    note_fallback(reading.kernel, fallback)
                    return self.upstream_forward(module, *args, **kwargs)
            return found.forward(module, *args, **kwargs)
        finally:
            running.module = outer

    def recognition(self, module: nn.Module) -> Recognition:
        hooks = saved_tensor_hooks()
        notes = None if hooks is None else hooks.notes
        # A recomputation must save what the forward pass saved, whatever has changed in between.
        if hooks is not None and hooks.recomputing and notes and notes.get(id(module)):
            return notes[id(module)]
        own = module.__dict__
        kept: _CachedRecognition | None = own.get(KEPT)
        # DataParallel's replicas start with their original's attributes. A new attribute may hide a method.
        if kept is None or kept.owner() is not module or kept.size != len(own) or not kept.guard.holds():
            own[KEPT] = kept = _CachedRecognition(self, module)
            kept.size = len(own)
        if notes is not None and notes.setdefault(id(module), kept.found) is not kept.found:
            # One region calls the module in two states, so its recomputation must look again too.
            notes[id(module)] = None
        return kept.found


class _CachedRecognition:
    def __init__(self, graft: Graft, module: nn.Module) -> None:
        self.owner, self.guard, self.size = weakref.ref(module), Guard(), 0
        self.found = graft.recognise(module, self.guard)

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the module is recognised anew."""


def attribute_counts(tables: list[dict[str, Any]]) -> list[int]:
    """For a guard, since a new attribute may hide a method. A module's first call changes none of them."""
    return [len(table) - (KEPT in table) for table in tables]


def parts_of(module: nn.Module) -> list[Part | None]:
    """The parts that its last call ran."""
    kept = vars(module).get(KEPT)
    return [] if kept is None else [part for _, part in kept.found.parts]


def forward_with(swap: Swap) -> Forward:
    """For a probe: a forward that runs `swap` alone, on a module of any class, and keeps nothing on it."""

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = Graft(type(module), [swap]).recognise(module, Reader())
        # A swap that fell back would agree with upstream trivially. One that leaves a share still runs.
        if not found.runs(swap):
            raise found.fallbacks_of(swap)[0]
        return found.forward(module, *args, **kwargs)

    return forward
