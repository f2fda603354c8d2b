"""Keep saved tensors on the host. They leave while the next layer runs, and come back one layer ahead."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.runtime.recompute import Held
from . import host

# A smaller tensor would waste most of its block.
LEAST_BYTES = 2**19

Getter = Callable[[], Tensor]


def on_device(x: Tensor) -> Getter:
    """Keep `x` where it is. Under saved-tensor hooks, autograd no longer checks for in-place changes."""
    held = Held([x.detach()])
    return lambda: held.get()[0].detach()


def _is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


class Offloaded:
    """One tensor. Its blocks are its own for as long as autograd holds it, so no later pass refills them."""

    def __init__(self, pool: host.PinnedPool, x: Tensor, earlier: list["Offloaded"]) -> None:
        """`earlier` are those of the layer before, which the backward pass needs next."""
        self.pool, self.earlier, self.has_changed = pool, earlier, False
        self.layout, self.dtype, self.device = (x.shape, x.stride()), x.dtype, x.device
        # The device's tensor of a copy that nobody has waited for, and how to wait.
        self.moving: tuple[Held, Callable[[], None]] | None = None
        self.blocks: list[Tensor] = []
        self.blocks += pool.take(x.nbytes)
        self._start(x.detach(), to_host=True)

    def _start(self, x: Tensor, to_host: bool) -> None:
        parts = x.as_strided((x.numel(),), (1,)).view(torch.uint8).split(host.BLOCK_BYTES)
        pinned = [block[: len(part)] for block, part in zip(self.blocks, parts, strict=True)]
        wait = self.pool.stream.start(pinned, parts) if to_host else self.pool.stream.start(parts, pinned)
        self.moving = Held([x]), wait

    def settle(self) -> Tensor | None:
        """Wait for the copy that is under way, if one is, and let go of its tensor on the device."""
        if self.moving is None:
            return None
        (held, wait), self.moving = self.moving, None
        wait()
        self.has_changed |= held.have_changed()
        return held.tensors[0]

    def prefetch(self) -> None:
        if self.moving is None:
            self._start(
                torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device), to_host=False
            )

    def get(self) -> Tensor:
        for each in (self, *self.earlier):
            each.prefetch()
        x = self.settle()
        assert x is not None
        if self.has_changed:
            raise RuntimeError("a tensor needed for the backward pass was modified by an in-place operation")
        return x

    def __del__(self) -> None:
        # A backward pass that stops short leaves a prefetch, which must not write to freed memory.
        self.settle()
        self.pool.unused += self.blocks


class Offloader:
    """One forward pass's."""

    def __init__(self, pool: host.PinnedPool) -> None:
        self.pool = pool
        self.earlier: list[Offloaded] = []
        self.own: list[Offloaded] = []

    def store(self, x: Tensor) -> Getter:
        if type(x) is not Tensor or x.nbytes < LEAST_BYTES or not _is_dense(x):
            return on_device(x)
        self.own.append(Offloaded(self.pool, x, self.earlier))
        return self.own[-1].get

    def storing(self, hidden: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        """Hooks that offload a layer's input. Its other arguments are shared with the other layers."""
        # The hooks live as long as what they saved, and so must not hold the tensor, or this pass's others.
        key, store = (hidden.data_ptr(), hidden.shape), weakref.WeakMethod(self.store)

        def pack(x: Tensor) -> Getter:
            return store()(x) if (x.data_ptr(), x.shape) == key else on_device(x)  # type: ignore[misc]

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get())

    def end_layer(self) -> None:
        for each in self.earlier:
            each.settle()
        self.earlier, self.own = self.own, []

    def finish(self) -> None:
        """After this the program may write to any of the tensors."""
        for each in (*self.earlier, *self.own):
            each.settle()
        self.earlier, self.own = [], []
