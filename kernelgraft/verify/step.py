"""One forward and backward pass that can be repeated, and that leaves the model and its job as they were."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.libraries import deepspeed, fsdp
from ..kernels.runtime.torch_private import parameters_of
from ..step.modules import Places

LOSS = "loss"
# As a `GradScaler` would, this keeps float16's small gradients from underflow. Other dtypes round the same.
LOSS_SCALES = 2.0**10, 2.0**5, 1.0
# For a matrix of zeros. A LoRA adapter then adds a few percent to its layer's output.
RANDOMIZED_STD = 0.01

Values = dict[str, Tensor | None]


def is_sharded(model: nn.Module) -> bool:
    return any(map(fsdp.manages, model.modules())) or any(map(deepspeed.manages, model.parameters()))


def paths_in(model: nn.Module) -> dict[nn.Module, str]:
    return {module: path or type(module).__name__ for path, module in model.named_modules()}


def not_finite(values: Values) -> list[str]:
    return [name for name, x in values.items() if x is not None and not x.isfinite().all()]


class Step:
    def __init__(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        self.model, self.loss_scale = model, LOSS_SCALES[0]
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError(
                "verify: the model has no trainable parameter, so there is no gradient to compare"
            )
        device = next(model.parameters()).device
        self.batch = dict(batch)
        self.leaves: dict[str, Tensor] = {}
        for name, value in batch.items():
            if isinstance(value, Tensor):
                self.batch[name] = own = value.detach().to(value.device if device.type == "meta" else device)
                if value.requires_grad:
                    self.leaves[name] = own.requires_grad_()
        self.randomized = 0
        # Sharding finds its parameters by their identity.
        self.leaves |= trainable if is_sharded(model) else {n: self._alias(p) for n, p in trainable.items()}
        self._aliases = {id(p): self.leaves[name] for name, p in trainable.items()}
        accelerators = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
        self.device_type = next((device.type for device in accelerators), "cpu")
        self.devices = [device.index for device in accelerators]

    def _alias(self, parameter: nn.Parameter) -> nn.Parameter:
        """A parameter on the same memory, without the hooks of an optimizer or of DDP."""
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        if parameter.ndim < 2 or parameter.any():
            return nn.Parameter(parameter.data)
        # A fresh adapter's B is zero, and with it every gradient that would show a fault.
        self.randomized += 1
        values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(self.randomized))
        return nn.Parameter(torch.empty_like(parameter).copy_(RANDOMIZED_STD * values))

    def on_aliases(self) -> contextlib.AbstractContextManager[object]:
        places = Places.of_tensors([parameters_of(module) for module in self.model.modules()])
        return places.where(lambda x: id(x) in self._aliases).aliased(lambda x: self._aliases[id(x)])

    def __call__(self, in_eval: Sequence[nn.Module] = ()) -> Values:
        """The loss and the scaled gradients. The `in_eval` modules run as in evaluation."""
        # Autocast's cached weight casts would tie this pass to the graph of the last.
        torch.clear_autocast_cache()
        with (
            torch.random.fork_rng(self.devices, device_type=self.device_type),
            torch.enable_grad(),
            _training_state_kept(self.model, list(self.leaves.values())),
        ):
            for module in in_eval:
                module.training = False
            loss = self._objective(self.model(**self.batch))
            (loss.float() * self.loss_scale).backward()
            return {LOSS: loss.detach(), **{name: leaf.grad for name, leaf in self.leaves.items()}}

    def _objective(self, output: Any) -> Tensor:
        """The loss, or for a call without one a fixed mixture of the first output's real positions."""
        first, mask = output[0], self.batch.get("attention_mask")
        if first.numel() == 1:
            return first.reshape(())
        if isinstance(mask, Tensor) and first.ndim > 2 and first.shape[:2] == mask.shape:
            first = first[mask.to(first.device) != 0]
        weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0)).to(first.device)
        return (first.float() - weights).square().mean()


@contextlib.contextmanager
def _training_state_kept(model: nn.Module, leaves: list[Tensor]) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    gradients = [leaf.grad for leaf in leaves]
    buffers = {buffer: buffer.clone() for buffer in model.buffers() if not buffer.is_meta}
    try:
        model.train()
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
        for buffer, values in buffers.items():
            buffer.data.copy_(values)
