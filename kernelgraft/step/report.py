"""What the report says of the switches that span the layers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from ..graft.fallbacks import Severity, Unsupported
from ..graft.guard import Reader
from ..graft.records import SWITCHED_OFF
from .decoder import DecoderSwap
from .decoding.survey import check_decoder
from .graphs import survey as replayable
from .graphs.state import has_graphs
from .graphs.threshold import threshold
from .memory import budget
from .packing import prefixes
from .packing import survey as packable
from .packing.unpad import check_padding_is_unread
from .state import BUDGET, GENERATE, GRAPHS, SHARE, TRAINING, UNPAD, StepState, state_of


def _check_can_share(decoder: nn.Module, reader: Reader) -> None:
    _check(UNPAD, decoder, state_of(decoder))
    prefixes.check_model(packable.survey(decoder, reader))
    prefixes.check_embeddings(decoder, reader)


_SURVEYS: dict[str, Callable[[nn.Module, Reader], object]] = {
    UNPAD: packable.survey,
    SHARE: _check_can_share,
    GRAPHS: replayable.survey,
    BUDGET: budget.survey,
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


def _detail(switch: str, decoder: nn.Module, swap: DecoderSwap, state: StepState) -> str:
    if switch == GRAPHS:
        text, replayed = f"in steps of up to {threshold(decoder):,} tokens", state.total("replayed")
        return f"{text}; {replayed:,} so far" if replayed else text
    if switch == GENERATE:
        return f"{state.decoded_by_graphs:,} of {state.decoded:,} steps so far" if state.decoded else ""
    if switch == SHARE:
        return f"{state.total('shared'):,} tokens so far" if state.total("shared") else ""
    return _unpad_detail(swap, state) if switch == UNPAD else f"up to {swap.activation_budget:g} GiB"


def _check(switch: str, decoder: nn.Module, state: StepState) -> None:
    state.check_enabled(switch)
    _SURVEYS[switch](decoder, Reader())
    if switch == UNPAD:
        check_padding_is_unread(state.history(TRAINING))


def switch_reports(
    decoder: nn.Module, swap: DecoderSwap | None, fallback: Unsupported | None, generates: bool
) -> Iterator[SwitchReport]:
    """`fallback` is why the swap does not run at all, if it does not."""
    wanted = {
        UNPAD: True,
        SHARE: True,
        GRAPHS: has_graphs(decoder),
        BUDGET: swap is not None and swap.activation_budget,
        GENERATE: generates and has_graphs(decoder),
    }
    for switch in filter(wanted.get, wanted):
        if swap is None or fallback is not None or not getattr(swap, switch):
            why = SWITCHED_OFF if swap is not None and not getattr(swap, switch) else fallback
            # No kernel is lost with these switches, so nothing warns of them.
            yield SwitchReport(switch, why and why.with_severity(Severity.QUIET))
            continue
        state = state_of(decoder)
        try:
            _check(switch, decoder, state)
        except Unsupported as found:
            yield SwitchReport(switch, found.copy())
        else:
            yield SwitchReport(switch, None, _detail(switch, decoder, swap, state))
