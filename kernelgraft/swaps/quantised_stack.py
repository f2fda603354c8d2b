"""The parameter that holds the experts' matrices in 4 bits, and behaves as the plain tensor would.

It keeps the plain one's name, shape and dtype, so PEFT makes the same adapters for it, and Transformers' own
code still runs. bitsandbytes' `replace_parameter_4bit` does not serve: PEFT then matches only whole names,
nests its adapters in another order, and loses a merge.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.libraries import bitsandbytes
from ..kernels.runtime.torch_private import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    tensor_without_storage,
    tree_map_only,
    written_by,
)
from .linear.four_bit import four_bit

aten = torch.ops.aten


def _no_address() -> int:
    raise RuntimeError("experts in 4 bits cannot be saved as they lie in memory; call save_pretrained")


class QuantisedStack(Tensor, bitsandbytes.Holds4bit):
    """An op reads it dequantised, and one that writes to it quantises it again. Its views are copies."""

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, codes: Tensor, state: Any, dtype: torch.dtype | None = None) -> Any:
        stack: Any = tensor_without_storage(cls, state.shape, dtype=dtype or state.dtype, device=codes.device)
        stack.codes, stack.quant_state = codes, state
        return stack

    def __init__(self, *_: Any) -> None:
        pass

    @torch.compiler.disable
    def dequantised(self) -> Tensor:
        return four_bit(self.codes, self.quant_state).matrix(None, self.dtype)

    def _mapped(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "QuantisedStack":
        state = copy.copy(self.quant_state)
        state.state2 = copy.copy(state.state2)
        for holder in bitsandbytes.holders_of(state):
            vars(holder).update(
                {name: change(x) for name, x in vars(holder).items() if isinstance(x, Tensor)}
            )
        return QuantisedStack(change(self.codes), state, dtype)

    def _tensors(self) -> list[Tensor]:
        holders = bitsandbytes.holders_of(self.quant_state)
        return [
            self.codes,
            *(x for holder in holders for x in vars(holder).values() if isinstance(x, Tensor)),
        ]

    def _write(self, values: Tensor) -> None:
        """In place, for its aliases and for CUDA graphs. DDP's broadcast of equal values changes nothing."""
        if not torch.equal(values, self.dequantised()):
            state = self.quant_state
            new = QuantisedStack(
                *bitsandbytes.quantise(values.to(state.dtype), state.quant_type, state.nested)
            )
            for own, theirs in zip(self._tensors(), new._tensors(), strict=True):
                own.copy_(theirs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A view takes over the version counter of its base, which an inference tensor cannot have.
        is_outside = func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
        with torch.inference_mode(False) if is_outside else contextlib.nullcontext():
            return cls._run(func, args, kwargs or {})

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0]
        if func in (aten.detach.default, aten.alias.default):
            return cls(first.codes, first.quant_state, first.dtype)
        if func in (aten.clone.default, TO_COPY) and (kwargs.get("dtype") or first.dtype).is_floating_point:
            where = kwargs.get("device") or first.device
            return first._mapped(lambda x: x.to(where, copy=True), kwargs.get("dtype") or first.dtype)
        # PyTorch sets a parameter to itself as it adds a parametrization.
        if func is aten.set_.source_Tensor and args[1] is first:
            return first
        plain = tree_map_only(cls, cls.dequantised, (args, kwargs))
        result = func(*plain[0], **plain[1])
        for own, values in zip(written_by(func, args, kwargs), written_by(func, *plain), strict=True):
            if isinstance(own, cls):
                own._write(values)
                result = own if result is values else result
        return result

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(
                "experts in 4 bits cannot be trained; give them LoRA through target_parameters, "
                "or leave quantize_experts off"
            )
        return self

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """`Module.to` and PEFT's merge come here."""
        if isinstance(values, QuantisedStack):
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
            self.codes, self.quant_state = values.codes, values.quant_state
        elif values.shape == self.shape:
            self.detach().copy_(values)
        else:
            raise RuntimeError("experts in 4 bits cannot be sharded; use DDP, or leave quantize_experts off")

    def untyped_storage(self) -> torch.UntypedStorage:
        """It is empty. safetensors asks for its address, and PyTorch's error would not name the cause."""
        storage: Any = super().untyped_storage()
        storage.data_ptr = _no_address
        return storage

    def __deepcopy__(self, memo: Any) -> Tensor:
        clone = self.detach().clone()
        return nn.Parameter(clone, False) if isinstance(self, nn.Parameter) else clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the plain tensor. That of a state dict is on the host, where a whole model's fit."""
        plain = self.dequantised()
        own = nn.Parameter(plain, False) if isinstance(self, nn.Parameter) else plain.cpu()
        return own.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantisedStack({self.quant_state.quant_type}, {tuple(self.shape)}, {self.dtype}, {self.device})"
        )
