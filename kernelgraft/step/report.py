"""What the report says of the switches that span the layers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from ..graft.fallbacks import Code, Severity, Unsupported, quiet
from ..graft.guard import Reader
from ..graft.libraries import transformers
from ..graft.records import SWITCHED_OFF, record_of
from .call import any_weight
from .decoder import DecoderSwap
from .decoding.survey import check_decoder
from .graphs import survey as replayable
from .graphs.state import has_graphs
from .graphs.threshold import threshold, with_tiles
from .memory import streams
from .memory import survey as plannable
from .memory.plan import GIB
from .modules import layers_of
from .packing import prefixes
from .packing import survey as packable
from .packing.unpad import check_padding_is_unread
from .sharding import Sharding
from .state import (
    AUTO,
    BUDGET,
    GENERATE,
    GRAPHS,
    KERNELS,
    OFFLOAD,
    SHARE,
    TRAINING,
    UNPAD,
    History,
    StepState,
    state_of,
)


def _check_can_share(decoder: nn.Module, reader: Reader) -> None:
    _check(UNPAD, decoder, state_of(decoder))
    prefixes.check_model(packable.survey(decoder, reader))
    prefixes.check_embeddings(decoder, reader)


def _check_can_keep(decoder: nn.Module, reader: Reader) -> None:
    # First, since it names a checkpoint_wrapper, under which checkpointing is not off.
    sharding = plannable.survey(decoder, reader).sharding
    if not any(vars(layer).get(transformers.CHECKPOINTS) for layer in layers_of(decoder)):
        raise quiet(Code.CHECKPOINTING, "checkpointing is off, so nothing is recomputed")
    if sharding is Sharding.ZERO3:
        raise quiet(Code.SHARDED, plannable.SAME_CALLS)


def _check_can_fit(decoder: nn.Module, reader: Reader) -> None:
    state_of(decoder).check_enabled(BUDGET)
    plannable.survey(decoder, reader)


_SURVEYS: dict[str, Callable[[nn.Module, Reader], object]] = {
    UNPAD: packable.survey,
    SHARE: _check_can_share,
    GRAPHS: replayable.survey,
    BUDGET: _check_can_keep,
    OFFLOAD: _check_can_fit,
    GENERATE: check_decoder,
}


class SwitchReport(NamedTuple):
    switch: str
    # Why no training step would use it.
    fallback: Unsupported | None
    detail: str = ""


def _unpad_detail(swap: DecoderSwap, state: StepState) -> str:
    if not swap.known and not state.probed:
        return "if a probe at the first step agrees"
    dropped, positions = state.total("dropped"), state.total("positions")
    remarks = {
        f"{dropped:,} of {positions:,} positions were padding, and dropped": dropped,
        "a packed row keeps the model's own attention, which reads across documents": state.joins_documents,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def cost_of_fitting(history: History) -> str:
    costs = {
        f"up to {history.most_recomputed} more layers recomputed": history.most_recomputed,
        f"tiles in {history.tiled:,}": history.tiled,
        f"up to {history.most_offloaded / GIB:.3g} GiB offloaded to the host": history.most_offloaded,
    }
    return f"{history.fitted:,} of {history.calls:,} steps, with " + ", ".join(filter(costs.get, costs))


def _budget_detail(swap: DecoderSwap, history: History) -> str:
    text = (
        "as the free memory allows"
        if swap.activation_budget == AUTO
        else f"up to {swap.activation_budget:g} GiB"
    )
    return f"{text}; {history.kept / history.calls:.0%} of the layers so far" if history.kept else text


def _detail(switch: str, decoder: nn.Module, swap: DecoderSwap, state: StepState) -> str:
    if switch == GRAPHS:
        most = with_tiles(threshold(decoder), state.history(TRAINING))
        text, replayed = f"in steps of up to {most:,} tokens", state.total("replayed")
        return f"{text}; {replayed:,} so far" if replayed else text
    if switch == GENERATE:
        return f"{state.decoded_by_graphs:,} of {state.decoded:,} steps so far" if state.decoded else ""
    if switch == SHARE:
        return f"{state.total('shared'):,} tokens so far" if state.total("shared") else ""
    history = state.history(TRAINING)
    if switch == OFFLOAD:
        return cost_of_fitting(history) if history.fitted else ""
    return _unpad_detail(swap, state) if switch == UNPAD else _budget_detail(swap, history)


def _check(switch: str, decoder: nn.Module, state: StepState) -> None:
    state.check_enabled(switch)
    _SURVEYS[switch](decoder, Reader())
    if switch == UNPAD:
        check_padding_is_unread(state.history(TRAINING))


def switch_reports(
    decoder: nn.Module, swap: DecoderSwap | None, fallback: Unsupported | None, generates: bool
) -> Iterator[SwitchReport]:
    """`fallback` is why the swap does not run at all, if it does not."""
    fell_back = {kernel for kernel, _, _ in record_of(decoder).fallbacks} if swap is not None else set()
    # By default the memory plan is not listed until a step has not fitted. It acts with `offload=False` too.
    was_short = swap is not None and (
        state_of(decoder).history(TRAINING).fitted or KERNELS[OFFLOAD] in fell_back
    )
    wanted = {
        UNPAD: True,
        SHARE: True,
        # Only a call tells offloaded weights from those of a model that runs on the CPU.
        GRAPHS: has_graphs(decoder) or KERNELS[GRAPHS] in fell_back,
        BUDGET: swap is not None and swap.activation_budget,
        OFFLOAD: swap is not None and (swap.offload is True or was_short),
        GENERATE: generates and has_graphs(decoder),
    }
    for switch in filter(wanted.get, wanted):
        is_off = swap is not None and switch != OFFLOAD and not getattr(swap, switch)
        if swap is None or fallback is not None or is_off:
            why = SWITCHED_OFF if is_off else fallback
            # No kernel is lost with these switches, so nothing warns of them.
            yield SwitchReport(switch, why and why.with_severity(Severity.QUIET))
            continue
        state = state_of(decoder)
        try:
            _check(switch, decoder, state)
            if getattr(swap, switch) == AUTO and not streams.has_own_memory(any_weight(decoder).device):
                raise quiet(Code.HARDWARE, "the model is not on a GPU")
        except Unsupported as found:
            yield SwitchReport(switch, found.copy())
        else:
            yield SwitchReport(switch, None, _detail(switch, decoder, swap, state))
