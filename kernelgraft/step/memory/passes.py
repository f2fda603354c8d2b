"""One forward pass under a memory plan."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ...graft.fallbacks import Unsupported
from ...graft.libraries import transformers
from ..sharding import Sharding
from .footprint import measure
from .host import PinnedPool
from .layer_state import LayerState
from .offload import Offloader, on_device
from .planned import Planned
from .recompute import KeptAttention, call_checkpointed
from .tiles import Tiles


class Replan(Exception):
    """The pass has found a fact that its plan lacked, and must start again."""


class MemoryPass:
    def __init__(self, planned: Planned, pool: PinnedPool | None, lock: Any) -> None:
        assert planned.survey is not None
        self.sharding = planned.survey.sharding
        self.planned, self.plan, self.survey = planned, planned.plan, planned.survey
        self.offloader = None if pool is None else Offloader(pool)
        self.lock = lock

    def tiles(self, index: int) -> Tiles | None:
        mixers = self.survey.mixers[index]
        is_tiled = self.plan.tile and self.plan.policies[index].recomputes and len(mixers) <= 1
        return (
            Tiles(self.plan.tile, next(iter(mixers), None)) if is_tiled and not self.survey.untiled else None
        )

    def check_is_measured(
        self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Measure each kind of layer once for batches of about one size, unless it needs tiles to fit."""
        step, corrections = self.planned.step, self.survey.corrections.setdefault(self.planned.size, {})
        can_measure = self.plan.fits and not self.plan.tile and self.sharding is not Sharding.ZERO3
        if can_measure and step.kinds[index] not in corrections:
            kept = measure(layer, (args[0].detach().requires_grad_(), *args[1:]), kwargs)
            corrections[step.kinds[index]] = kept / step.layers[index].kept
            self._start_again()

    def _start_again(self) -> None:
        """A sharded pass goes on, and only the next one is planned better."""
        if self.sharding is Sharding.NONE:
            raise Replan

    @contextlib.contextmanager
    def storing(self, index: int, hidden: Tensor) -> Iterator[None]:
        """Around whatever saves the layer's input."""
        offloader, offloads = self.offloader, self.plan.policies[index].offloads
        with offloader.storing(hidden) if offloader and offloads else contextlib.nullcontext():
            yield
        if offloader is not None:
            offloader.end_layer()

    def recomputed(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        policy, tiles, own = self.plan.policies[index], self.tiles(index), vars(layer)
        is_default = (
            policy == self.planned.default[index] and tiles is None and not transformers.offloads(own)
        )
        if is_default or self.sharding is Sharding.ZERO3:
            return layer(*args, **kwargs)
        store: Callable[..., Any] = self.offloader.store if self.offloader and policy.offloads else on_device
        restored = LayerState(self.survey.places[index], self.lock).restored
        attention = KeptAttention(store) if policy.keeps_attention else contextlib.nullcontext
        routers = transformers.recorded().get(transformers.ROUTERS, [])
        earlier = len(routers)
        try:
            output = call_checkpointed(layer, args, kwargs, tiles, restored, attention)
        except Unsupported as cause:
            if tiles is None:
                raise
            self.survey.untiled.append(cause.copy())
            self._start_again()
            output = call_checkpointed(layer, args, kwargs, restored=restored)
        if transformers.is_reentrant(own):
            # There the routers' loss trains nothing.
            routers[earlier:] = [x.detach() for x in routers[earlier:]]
        return output

    def close(self) -> None:
        if self.offloader is not None:
            self.offloader.finish()
