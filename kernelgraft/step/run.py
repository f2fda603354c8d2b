"""Run a plan: the decoder's own forward, on a proxy whose layers are packed, kept or replayed."""

import functools
from typing import Any

from torch import nn

from ..graft.libraries import transformers
from ..graft.proxy import Proxy
from ..graft.swap import Forward
from .graphs.replay import Replay
from .memory.budget import Policy, Spending, default_policy
from .modules import LAYERS
from .packing.layers import PackedPass
from .packing.unpad import Packing


def _call_layer(
    spending: Spending | None,
    replay: Replay | None,
    index: int,
    layer: nn.Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    policy = default_policy(layer) if spending is None else spending.policy(index, layer, args, kwargs)
    if replay is not None:
        return replay.call_layer(index, policy, args, kwargs)
    if policy is Policy.RECOMPUTE:
        return layer(*args, **kwargs)
    with transformers.without_checkpointing(layer):
        return layer(*args, **kwargs)


def run_pass(
    inner: Forward,
    module: Any,
    given: dict[str, Any],
    packing: Packing | None = None,
    spending: Spending | None = None,
    replay: Replay | None = None,
) -> Any:
    """The decoder's output. After a packed batch, its tensors are packed too."""
    packed, layers = None if packing is None else PackedPass(packing, module.config, given), []
    for index, layer in enumerate(getattr(module, LAYERS)):
        call = functools.partial(_call_layer, spending, replay, index, layer)
        layers.append(
            Proxy(layer, call if packed is None else functools.partial(packed.call_layer, call, index))
        )
    own: dict[str, Any] = {LAYERS: layers}
    if packed is not None:
        own["config"], given = packed.masks.config(), packed.given
    output = inner(Proxy(module, **own), **given | {"return_dict": True})
    if replay is not None:
        replay.finish()
    return output
