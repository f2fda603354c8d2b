"""The swap for a block of experts. It takes the place of `grouped_mm` in Transformers' experts interface."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.code import REPLACED_AFTER, Code
from ..graft.guard import Reader
from ..graft.libraries import tensor_parallel
from ..graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ..graft.probe import WIDTH, compare_forwards, noise, rows_of_every_scale, twin_of
from ..graft.rebind import helper_of, rebind
from ..graft.recognition import Recognition, forward_with
from ..graft.records import note_fallback
from ..graft.swap import Forward, Swap
from ..kernels import gather_by_expert, sort_by_expert, sum_from_experts
from ..kernels.ops.swiglu import HALVES, PAIRS, activate
from ..kernels.runtime.device import autocast_dtype
from ..kernels.runtime.recompute import recomputed
from ..kernels.runtime.torch_private import children_of
from .children import SHARDING
from .gating import Gating, gatings_of
from .modules import ExpertsModule

INTERFACE, CHOICE = "experts_interface", "_experts_implementation"
# Transformers' defaults. Whoever chooses another implementation keeps it.
REPLACED = ("grouped_mm", "auto")


def _parameter_names(module: ExpertsModule) -> list[str]:
    """The two matrices, and then any biases."""
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*names, *(f"{name}_bias" for name in names)] if module.has_bias else names


def _owners(ends: Tensor, n_rows: int, dtype: torch.dtype) -> Tensor:
    """[rows, experts], with a one at each row's expert. A product with it adds biases, with no atomics."""
    before_the_end = torch.arange(n_rows, device=ends.device)[:, None] < ends
    return before_the_end.to(dtype).diff(prepend=ends.new_zeros((n_rows, 1), dtype=dtype))


def _is_split(module: nn.Module, reader: Reader) -> bool:
    return bool(reader.attribute(module, "_is_expert_parallel") or tensor_parallel.places_of_methods(module))


@dataclass(frozen=True)
class ExpertsSwap(Swap):
    """Experts without a gate call their own activation."""

    switch = "experts"
    kernel = "gather_by_expert, sum_from_experts"

    gating: Gating | None = None

    def variants(self, module: ExpertsModule) -> Iterator[Swap]:
        if not hasattr(module, "has_gate"):
            raise Obstacle("it does not use Transformers' experts interface")
        if not module.has_gate:
            yield self
            return
        for packing in (HALVES, PAIRS):
            yield from map(ExpertsSwap, gatings_of(module, packing))

    def absence(self, model: nn.Module) -> str | None:
        blocks = [children_of(module).get("experts") for module in model.modules()]
        names = sorted({type(block).__name__ for block in blocks if block is not None})
        if not names:
            return None
        return (
            f"its experts are {', '.join(names)}, as those of a quantised checkpoint or of remote code are; "
            "load plain weights into Transformers' own class, or pass experts=False"
        )

    def relies_on(self, upstream: Forward, code: Code) -> None:
        code.add(upstream)
        for name in REPLACED:
            code.add(helper_of(upstream, INTERFACE).get(name))

    def recognise(self, module: ExpertsModule, found: Recognition) -> None:
        reader = found.reader
        chosen = reader.attribute(reader.attribute(module, "config"), CHOICE)
        if chosen not in REPLACED:
            raise Obstacle(f"the model was set to experts_implementation={chosen!r}")
        if reader.attribute(module, "has_post_expert_norm"):
            raise Obstacle("its experts have a norm")
        # The rows of another rank's experts are never written, and a bias's gradient would read them.
        if reader.attribute(module, "has_bias") and (
            reader.is_hooked(module, SHARDING) or _is_split(module, reader)
        ):
            raise Obstacle("its experts have biases, and are split over ranks or have a hook", Alarm.WARNING)
        if self.gating is not None:
            self.gating.check(module, reader)

    def obstacle_for_call(
        self, obstacle: Obstacle, module: ExpertsModule, given: Mapping[str, Any]
    ) -> Obstacle:
        # `generate` chooses another implementation while it decodes.
        return obstacle if torch.is_grad_enabled() else obstacle.with_alarm(Alarm.NONE)

    def run(
        self, module: ExpertsModule, x: Tensor, choices: Tensor, weights: Tensor, parameters: list[Tensor]
    ) -> Tensor:
        from transformers.integrations.moe import _grouped_linear

        # Autocast does not know the grouped matmul, which is slow in float32.
        dtype = autocast_dtype(x) or parameters[0].dtype
        slots, ends = sort_by_expert(choices, parameters[0].shape[0])
        owners = _owners(ends, slots.numel(), dtype) if module.has_bias else None

        def project(rows: Tensor, step: int) -> Tensor:
            rows = _grouped_linear(rows, parameters[step].to(dtype), ends, is_transposed=module.is_transposed)
            return rows if owners is None else rows.addmm_(owners, parameters[2 + step].to(dtype))

        tokens = x.to(dtype)
        with recomputed(gather_by_expert, tokens, slots=slots) as rows:
            rows = project(rows, 0)
        if self.gating is not None:
            with recomputed(activate, rows, how=self.gating.read(module)) as rows:
                rows = project(rows, 1)
        else:
            rows = project(module.act_fn(rows), 1)
        return sum_from_experts(rows, slots, weights).to(x.dtype)

    def rebound(self, forward: Forward) -> Forward:
        shared = helper_of(forward, INTERFACE)
        probed = {name: shared[name] for name in REPLACED if name in shared}

        def experts(
            module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
        ) -> Tensor:
            # PEFT computes a weight each time that it is read.
            parameters = [getattr(module, name) for name in _parameter_names(module)]
            obstacle = tensor_obstacle(hidden_states, top_k_weights, *parameters)
            chosen = getattr(module.config, CHOICE)
            theirs = shared[chosen]
            if theirs is not probed.get(chosen):
                obstacle = Obstacle(REPLACED_AFTER.format(f"the experts' {chosen} function"), Alarm.WARNING)
            if obstacle is None:
                return self.run(module, hidden_states, top_k_index, top_k_weights, parameters)
            note_fallback(self.kernel, obstacle)
            return theirs(module, hidden_states, top_k_index, top_k_weights)

        # An interface's own entries hide the shared ones, and no other model sees them.
        own = copy.deepcopy(shared)
        for name in REPLACED:
            own[name] = experts
        return rebind(forward, {INTERFACE: own})[0]

    def probe(self, module: ExpertsModule, upstream: Forward) -> None:
        outputs = WIDTH * (1 + module.has_gate)
        inner = noise(3, outputs, WIDTH) / 4
        values = inner.mT.contiguous() if module.is_transposed else inner, noise(3, WIDTH, WIDTH)
        biases = noise(3, outputs) / 4, noise(3, WIDTH)
        twin = twin_of(
            module,
            dict(zip(_parameter_names(module), (*values, *biases), strict=False)),
            {name: twin_of(child) for name, child in module.named_children() if name == "act_fn"},
        )
        if self.gating is not None:
            self.gating.probe_child(module)
            self.gating.check_reads_no_other_setting(module, getattr(type(module), "_apply_gate", None))
            vars(twin).update(self.gating.twin_settings())
        config = SimpleNamespace(**{CHOICE: "grouped_mm"})
        vars(twin).update(config=config, num_experts=3)
        choices = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0]])
        compare_forwards(
            twin, upstream, forward_with(self), rows_of_every_scale(WIDTH)[0], choices, noise(4, 2)
        )
