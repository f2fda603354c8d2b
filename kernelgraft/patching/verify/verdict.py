"""Check on the user's own model and batch that the kernels leave the loss and gradients unchanged."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import graft_of, patched_class, set_class, upstream_class
from ...graft.libraries import transformers
from ...graft.records import RECORDS
from ...graft.swap import Swap
from ...step.decoder import UnpadSwap
from ...swaps.linear.fp8 import FP8Swap, names_in_fp8
from ..apply import Snapshot, patch_model
from ..report import report
from ..table import read_switches
from .choices import Choices, same_choices
from .rounding import FLOAT32_UNIT, ExactCrossEntropy, RoundingNoise

LOSS = "loss"

# How many times the unpatched model's own response to rounding a difference may be.
ALLOWANCE = 4.0
# The response of a sum that cancels, or of a value next to a clamp's limit, varies tenfold between draws of
# the noise. So a mismatch is believed only after the further ones.
FIRST_DRAWS, FURTHER_DRAWS = range(2), range(2, 12)


@dataclass(frozen=True)
class Difference:
    """The loss or one parameter's gradient: its relative distance from the unpatched value, and the limit."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if everything agrees. If not, `module` is the first swap that diverges, under `switch`."""

    differences: tuple[Difference, ...]
    backend: str
    module: str | None = None
    switch: str | None = None

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        worst = max(self.differences, key=lambda d: (not d.ok, d.error / d.tolerance))
        figures = f"{worst.name} is off by {worst.error:.1e}, where {worst.tolerance:.1e} is allowed"
        if self.ok:
            gradients = len(self.differences) - 1
            return f"match: the loss and {gradients} gradients agree ({self.backend}). At worst, {figures}."
        failed = sum(not difference.ok for difference in self.differences)
        return (
            f"MISMATCH in {failed} of {len(self.differences)} values ({self.backend}): {figures}. "
            f"The first module that diverges is {self.module}; {self.switch}=False turns its kernel off."
        )


class _Step:
    """One forward and backward pass, repeatable from the same state."""

    def __init__(self, model: nn.Module, batch: Mapping[str, Any], quiet: Sequence[nn.Module] = ()) -> None:
        """The `quiet` modules run as in evaluation."""
        self.model, self.quiet = model, quiet
        self.choices: Choices = {}
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise ValueError(
                "verify: the model has no trainable parameter, so there is no gradient to compare"
            )
        device = next(model.parameters()).device
        self.batch = {
            name: value.to(device) if isinstance(value, Tensor) and device.type != "meta" else value
            for name, value in batch.items()
        }
        accelerators = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
        self.device_type = next((device.type for device in accelerators), "cpu")
        self.devices = [device.index for device in accelerators]

    def __call__(self) -> dict[str, Tensor | None]:
        # Autocast's cached weight casts would tie this pass to the graph of the last.
        torch.clear_autocast_cache()
        with (
            torch.random.fork_rng(self.devices, device_type=self.device_type),
            torch.enable_grad(),
            _training_state_kept(self.model),
            same_choices(self.model, self.choices),
        ):
            for module in self.quiet:
                module.training = False
            with contextlib.nullcontext() if self.devices else ExactCrossEntropy():
                loss = _objective(self.model(**self.batch))
            loss.backward()
            return {LOSS: loss.detach(), **{name: p.grad for name, p in self.parameters.items()}}


def _objective(output: Any) -> Tensor:
    """The loss, or for a call without one a fixed mixture of the first output."""
    first = output[0]
    if first.numel() == 1:
        return first.reshape(())
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0)).to(first.device)
    return (first.float() - weights).square().mean()


@contextlib.contextmanager
def _training_state_kept(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers() if not buffer.is_meta}
    model.train()
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, values in buffers.items():
            buffer.data.copy_(values)


def _distances(expected: dict[str, Tensor | None], actual: dict[str, Tensor | None]) -> dict[str, float]:
    distances = {}
    for name, want in expected.items():
        got = actual[name]
        if want is None or got is None:
            distances[name] = 0.0 if want is got else float("inf")
        else:
            gap = float((got.float() - want.float()).norm())
            distances[name] = gap and gap / max(float(want.float().norm()), 1e-30)
    return distances


def _tolerances(step: _Step, expected: dict[str, Tensor | None], seeds: range) -> dict[str, float]:
    """Measure how far rounding alone moves each value of the unpatched model."""
    draws = []
    for seed in seeds:
        with RoundingNoise(step.model, seed) as noise:
            draws.append(_distances(expected, step()))
    moved = {name: max(draw[name] for draw in draws) for name in expected}
    # A value with few elements can move little by chance, so none is held below the typical one.
    typical = statistics.median(distance for name, distance in moved.items() if name != LOSS)
    # A gradient far below the others can be mere rounding in upstream's sums, which the noise does not stir.
    # That of a fast decay is one. So none is judged more finely than float32 resolves a typical gradient.
    sizes = {name: float(value.float().norm()) for name, value in expected.items() if value is not None}
    resolution = FLOAT32_UNIT * statistics.median(sizes.values())
    floors = {name: resolution / size for name, size in sizes.items() if size}
    return {
        name: ALLOWANCE
        * max(distance, noise.unit / 4 if name == LOSS else typical, floors.get(name, 0), 1e-6)
        for name, distance in moved.items()
    }


def verify(model: nn.Module, batch: Mapping[str, Any]) -> Verdict:
    """Run a training step on `batch` patched and unpatched, and compare the loss and every gradient.

    A model that is not patched is checked with every switch on. Call this under the autocast that training
    uses. Routers choose alike in every pass, and the unpatched linear attention runs packed documents one by
    one. The model, its gradients and the random state are left as they were.
    """
    dropouts = [module for module in model.modules() if _drops_out(module)]
    if not dropouts or all(batch.get(name) is None for name in ("attention_mask", "position_ids")):
        return _compare(_Step(model, batch))
    # Dropout draws other masks on a flattened batch, so each of the two is checked without the other.
    verdict = _compare(_Step(model, batch), without=UnpadSwap)
    return verdict and _compare(_Step(model, batch, quiet=dropouts))


def _drops_out(module: nn.Module) -> bool:
    return bool(module.p if isinstance(module, nn.Dropout) else transformers.random_rates(module))


def _compare(step: _Step, without: type[Swap] | tuple[()] = ()) -> Verdict:
    model = step.model
    before = Snapshot(model)
    try:
        # These passes are not the job's, so its report must not count them.
        RECORDS.update({module: record.copy() for module, record in before.records.items()})
        if not before.classes:
            patch_model(model, read_switches({}), strict=False)
        backend = report(model).backend
        if any(map(names_in_fp8, model.modules())):
            # Its rounding would hide any fault.
            backend += ", checked without fp8"
        grafts = {module: graft_of(module) for module in model.modules()}
        swaps = {
            module: [swap for swap in graft.current_swaps(module) if not isinstance(swap, (FP8Swap, without))]
            for module, graft in grafts.items()
            if graft is not None
        }
        make_class: Any = functools.cache(patched_class)

        def keep_only(kept: Sequence[tuple[nn.Module, Swap]]) -> None:
            for module, own in swaps.items():
                running = (swap if (module, swap) in kept else swap.baseline() for swap in own)
                set_class(module, make_class(upstream_class(module), tuple(filter(None, running))))

        keep_only(())
        expected = step()
        for name, value in expected.items():
            if value is not None and not value.isfinite().all():
                raise ValueError(f"verify: the unpatched model's {name} is not finite on this batch")
        tolerances = _tolerances(step, expected, FIRST_DRAWS)

        def differences(kept: Sequence[tuple[nn.Module, Swap]]) -> tuple[Difference, ...]:
            keep_only(kept)
            distances = _distances(expected, step())
            return tuple(Difference(name, distances[name], tolerances[name]) for name in expected)

        found = differences([(module, swap) for module, own in swaps.items() for swap in own])
        if not all(difference.ok for difference in found):
            keep_only(())
            for name, tolerance in _tolerances(step, expected, FURTHER_DRAWS).items():
                tolerances[name] = max(tolerances[name], tolerance)
            found = tuple(Difference(d.name, d.error, tolerances[d.name]) for d in found)
        if all(difference.ok for difference in found):
            return Verdict(found, backend)
        order = [
            (module, swap) for module in _in_order_of_finishing(step, list(swaps)) for swap in swaps[module]
        ]
        # The shortest run of swaps that fails ends in the culprit, be its fault in forward or in backward.
        good, bad = 0, len(order)
        while bad - good > 1:
            middle = (good + bad) // 2
            if all(difference.ok for difference in differences(order[:middle])):
                good = middle
            else:
                bad = middle
        culprit, swap = order[bad - 1]
        path = next(path for path, module in model.named_modules() if module is culprit)
        return Verdict(found, backend, path or type(culprit).__name__, swap.switch)
    finally:
        before.restore()


def _in_order_of_finishing(step: _Step, modules: list[nn.Module]) -> list[nn.Module]:
    finished: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda called, *_: finished.append(called)))
        step()
    return list(dict.fromkeys([*finished, *modules]))
