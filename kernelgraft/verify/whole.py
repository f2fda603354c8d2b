"""Compare the whole patched model with Transformers' own code. It shows what lies between the ops."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..graft.classes import graft_of, patched_class, set_class, upstream_class
from ..graft.libraries import transformers
from ..graft.swap import Swap
from ..step.decoder import DecoderSwap
from ..swaps.linear.fp8 import FP8Swap
from ..swaps.loss.fused import FusedLossSwap
from .choices import Choices, same_choices
from .rounding import FLOAT32_UNIT, ExactVocabularySums, RoundingNoise, softmax_unit
from .step import LOSS, LOSS_SCALES, Step, Values, not_finite
from .verdict import ALLOWANCE, DRAWS, Difference, distance, judged

Swapped = Sequence[tuple[nn.Module, Swap]]

FIRST_DRAWS = 2


class Swaps:
    """Turns a model's swaps off and on."""

    def __init__(self, model: nn.Module) -> None:
        grafts = {module: graft_of(module) for module in model.modules()}
        self.by_module = {m: graft.current_swaps(m) for m, graft in grafts.items() if graft is not None}
        self.all = [(module, swap) for module, own in self.by_module.items() for swap in own]
        self._class: Any = functools.cache(patched_class)

    def keep_only(self, kept: Swapped) -> None:
        chosen = set(kept)
        for module, own in self.by_module.items():
            running = (swap if (module, swap) in chosen else swap.baseline() for swap in own)
            set_class(module, self._class(upstream_class(module), tuple(filter(None, running))))


class Comparison:
    def __init__(
        self, step: Step, swaps: Swaps, large: bool, in_eval: Sequence[nn.Module] = (), unpads: bool = True
    ) -> None:
        """Run the unpatched model. The `in_eval` modules run as in evaluation.

        If the batch is `large`, it is checkpointed, and has the fused loss too.
        """
        self.step, self.swaps, self.large, self.in_eval = step, swaps, large, in_eval
        self.shared = [pair for pair in swaps.all if large and isinstance(pair[1], FusedLossSwap)]
        # The rounding of fp8 would hide any fault here.
        left_out = FP8Swap if unpads else (FP8Swap, DecoderSwap)
        self.compared = [p for p in swaps.all if p not in self.shared and not isinstance(p[1], left_out)]
        self.choices: Choices = {}
        for step.loss_scale in LOSS_SCALES:
            self.expected = self._run(())
            broken = not_finite(self.expected)
            if not broken or LOSS in broken:
                break
        if broken:
            raise ValueError(f"verify: the unpatched model's {broken[0]} is not finite on this batch")
        self.zeros = [
            name for name, x in self.expected.items() if name != LOSS and (x is None or not x.any())
        ]
        if len(self.zeros) == len(step.leaves):
            raise ValueError("verify: every gradient of the unpatched model is zero on this batch")
        self.unit = FLOAT32_UNIT
        first = [self._draw(seed) for seed in range(FIRST_DRAWS)]
        self.limits = {name: ALLOWANCE * max(draw[name] for draw in first) for name in self.expected}

    def _run(self, swapped: Swapped, exact_sums: bool = True) -> Values:
        self.swaps.keep_only([*self.shared, *swapped])
        model = self.step.model
        # The unpatched layers keep the padding, and more of each token.
        cached = transformers.setting("use_cache", self.step.batch, getattr(model, "config", None))
        lean = self.large and not swapped and not cached
        with (
            ExactVocabularySums() if exact_sums else contextlib.nullcontext(),
            transformers.with_checkpointing(model) if lean else contextlib.nullcontext(),
            same_choices(model, self.choices),
        ):
            return self.step(self.in_eval)

    def _errors(self, actual: Values) -> dict[str, float]:
        return {name: distance(actual[name], want).error for name, want in self.expected.items()}

    def _draw(self, seed: int) -> dict[str, float]:
        """How far rounding alone moves each value of the unpatched model, that of its softmax included."""
        with RoundingNoise(self.step.model, seed) as noise:
            moved = self._errors(self._run((), exact_sums=False))
        self.unit = noise.unit
        # A value with few elements can move little by chance, so none is held below the typical one.
        typical = statistics.median(moved[name] for name in moved.keys() - {LOSS, *self.zeros})
        # A gradient far below the others can be mere rounding in upstream's sums, which the noise does not
        # move, as that of a fast decay is. So none is judged more finely than float32 resolves a typical one.
        sizes = {n: float(x.float().norm()) for n, x in self.expected.items() if n != LOSS and x is not None}
        resolution = FLOAT32_UNIT * statistics.median(filter(None, sizes.values()))
        floors = {name: max(typical, resolution / size if size else 0) for name, size in sizes.items()}
        least = max(1e-6, softmax_unit(self.expected[LOSS]))
        return {name: max(error, floors.get(name, noise.unit / 4), least) for name, error in moved.items()}

    def _further_draws(self) -> Iterator[dict[str, float]]:
        for seed in range(FIRST_DRAWS, DRAWS):
            yield {name: ALLOWANCE * moved for name, moved in self._draw(seed).items()}

    def differences(self, insist: bool = True) -> tuple[Difference, ...]:
        """Compare with the patched model. With `insist`, a failure gets further draws of the noise."""
        errors = self._errors(self._run(self.compared))
        found = judged(errors, self.limits, self._further_draws() if insist else ())
        self.limits = {difference.name: difference.tolerance for difference in found}
        return tuple(found)

    def culprit(self) -> tuple[nn.Module, Swap]:
        """Bisect for the shortest run of swaps that fails, in forward or in backward, and return its last."""
        finished: list[nn.Module] = []
        with contextlib.ExitStack() as hooks:
            for module in self.swaps.by_module:
                hooks.enter_context(module.register_forward_hook(lambda called, *_: finished.append(called)))
            self._run(self.compared)
        places = {module: i for i, module in enumerate(dict.fromkeys([*finished, *self.swaps.by_module]))}
        order = sorted(self.compared, key=lambda pair: places[pair[0]])
        good, bad = 0, len(order)
        while bad - good > 1:
            middle = (good + bad) // 2
            errors = self._errors(self._run(order[:middle]))
            if all(error <= self.limits[name] for name, error in errors.items()):
                good = middle
            else:
                bad = middle
        return order[bad - 1]
