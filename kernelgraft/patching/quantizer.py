"""`quantize_experts`: have `load_in_4bit` quantise each stack of experts as soon as it has been read."""

import contextlib
import copy
import os
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ..graft.libraries import bitsandbytes, peft
from ..kernels.runtime.torch_private import parameters_of
from ..swaps.experts import stacks_of
from ..swaps.quantised_stack import QuantisedStack

_METHOD = "bitsandbytes_4bit"
# With it, Transformers reads no weight before its turn.
_ONE_BY_ONE = "HF_DEACTIVATE_ASYNC_LOAD"
# The experts that are loading, with their model's `BitsAndBytesConfig`.
_loading: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _is_wanted(module: nn.Module, name: str) -> bool:
    return module in _loading and name in stacks_of(module)


def _quantised(module: nn.Module, name: str, values: nn.Parameter | None) -> nn.Parameter | None:
    """What PyTorch registers in place of `values`."""
    if values is None or values.is_meta or isinstance(values, QuantisedStack) or not _is_wanted(module, name):
        return None
    config = _loading[module]
    packed = bitsandbytes.quantise(values.data, config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant)
    stack = nn.Parameter(QuantisedStack(*packed), requires_grad=False)
    # Transformers marks the weights that it must not initialise.
    vars(stack).update(vars(values))
    return stack


class ExpertsQuantizer(Bnb4BitHfQuantizer):
    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().preprocess_model(model, *args, **kwargs)
        for path, module in model.named_modules():
            widths = [getattr(module, name).shape[-1] for name in stacks_of(module)]
            fits = widths and not any(width % bitsandbytes.BLOCK for width in widths)
            if fits and should_convert_module(path, self.modules_to_not_convert):
                _loading[module] = self.quantization_config
                # For a checkpoint whose linear layers are in 4 bits already, it would read ahead.
                os.environ[_ONE_BY_ONE] = "1"

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """By this, Transformers makes the device map and reserves memory."""
        path, _, name = param_name.rpartition(".")
        if _is_wanted(model.get_submodule(path), name):
            return 0.5
        return super().param_element_size(model, param_name, param)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, Any]]:
        """Transformers cannot load experts in 4 bits, so `save_pretrained` gets them dequantised."""
        if any(map(peft.is_lora, model.modules())):
            # Only the adapters are saved.
            return super().get_state_dict_and_metadata(model)
        tensors = model.state_dict().items()
        return {k: x.dequantised().cpu() if isinstance(x, QuantisedStack) else x for k, x in tensors}, {}

    def dequantize(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            for name, x in list(parameters_of(module).items()):
                if isinstance(x, QuantisedStack):
                    setattr(module, name, nn.Parameter(x.dequantised()))
        return super().dequantize(model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds plain experts, and loads without us."""
        return Bnb4BitHfQuantizer, (self.quantization_config,), vars(self)

    def __deepcopy__(self, memo: Any) -> "ExpertsQuantizer":
        clone = object.__new__(ExpertsQuantizer)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


@contextlib.contextmanager
def quantising_experts() -> Iterator[None]:
    """The context of one `from_pretrained`. It leaves Transformers as it found it."""
    stock, before = AUTO_QUANTIZER_MAPPING[_METHOD], os.environ.get(_ONE_BY_ONE)
    AUTO_QUANTIZER_MAPPING[_METHOD] = ExpertsQuantizer
    try:
        with register_module_parameter_registration_hook(_quantised):  # type: ignore[arg-type]
            yield
    finally:
        AUTO_QUANTIZER_MAPPING[_METHOD] = stock
        _loading.clear()
        os.environ.pop(_ONE_BY_ONE, None)
        os.environ.update({} if before is None else {_ONE_BY_ONE: before})
