"""What the switches did in a training run, and what the user can change where they did not."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from ..graft.classes import swaps_of
from ..graft.fallbacks import Code
from ..graft.records import RECORDS, Record
from ..step.decoder import DecoderSwap
from ..step.report import cost_of_fitting
from ..step.state import GENERATE, KERNELS, TRAINING, History
from .table import SWITCHES

# The share of the recomputation from which keeping it is worth a suggestion.
WORTH_KEEPING = 0.25


class Summary:
    """It holds the model's records, which go on counting, and not the model."""

    def __init__(self, model: nn.Module) -> None:
        self.name = type(model).__name__
        # With each record, the switch that each of its kernels belongs to.
        self.records: list[tuple[Record, dict[str, str]]] = []
        for module in filter(RECORDS.__contains__, model.modules()):
            switches = {swap.kernel: swap.switch for swap in swaps_of(module)}
            if DecoderSwap.kernel in switches:
                switches = {kernel: switch for switch, kernel in KERNELS.items()}
            self.records.append((RECORDS[module], switches))

    def _history(self) -> History:
        """That of the decoder which had the most positions."""
        histories = [record.step.history(TRAINING) for record, _ in self.records if record.step is not None]
        return max(histories, key=lambda history: (history.positions, history.calls), default=History())

    def _losses(self, steps: int) -> Iterator[str]:
        """One line for each switch and code, with the reason that was given most often."""
        reasons: dict[tuple[str, Code], Counter[str]] = {}
        for record, switches in self.records:
            for (kernel, code, reason), count in record.fallbacks.items():
                if kernel in switches:
                    reasons.setdefault((switches[kernel], code), Counter())[reason] += count
        for switch, code in sorted(reasons, key=lambda key: SWITCHES.index(key[0])):
            counts = reasons[switch, code]
            share = (
                f"{counts.total():,} of {steps:,} steps"
                if switch in KERNELS and switch != GENERATE
                else f"{counts.total():,} calls"
            )
            yield f"  {switch} fell back in {share}: {counts.most_common(1)[0][0]}. Remedy: {code.remedy}."

    def __str__(self) -> str:
        """Empty if the model has not trained."""
        history = self._history()
        losses = list(self._losses(history.calls))
        if not history.calls:
            return "\n".join([f"kernelgraft summary for {self.name}:", *losses]) if losses else ""
        padding = "met no padding" if history.positions else "dropped no padding"
        if history.padding:
            dropped, share = history.dropped / history.padding, history.padding / history.positions
            padding = f"dropped {dropped:.0%} of the padding, which was {share:.0%} of all positions"
        if history.shared:
            padding += f", shared {history.shared / (history.positions - history.padding):.0%} of the tokens"
        steps = f"replayed {history.replayed / history.calls:.0%} of {history.calls:,} steps"
        lines = [f"kernelgraft summary for {self.name}: {padding}, and {steps}.", *losses]
        if history.fitted:
            lines.append(f"  It saved memory in {cost_of_fitting(history)}.")
        if (share := history.could_keep / history.calls) >= WORTH_KEEPING:
            lines.append(
                f'  activation_budget="auto" would spend free memory to recompute about {share:.0%} less.'
            )
        return "\n".join(lines)
