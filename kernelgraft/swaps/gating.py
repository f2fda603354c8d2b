"""How an MLP or a block of experts activates: where its function and its settings are to be found."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..graft.classes import upstream_class
from ..graft.code import is_stock
from ..graft.fallbacks import Code, Unsupported, warning
from ..graft.guard import Reader
from ..graft.probe import probe_copy
from ..graft.rebind import names_used_by
from ..kernels.ops.nonlinearities import IN_PYTORCH
from ..kernels.ops.swiglu import HALVES, Activation
from .children import check_skippable

# What a class's name proposes.
_FUNCTIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "BloomGelu"), "gelu_tanh"),
    "AccurateGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "gelu_sigmoid",
}
_HOMES = ("transformers.activations", "torch.nn.modules.activation")
# A probe's values reach this limit, whatever the model's is.
_PROBED = {"limit": 1.5, "alpha": 1.3}


def is_activation(module: nn.Module) -> bool:
    return upstream_class(module).__module__ in _HOMES


def activation_child(module: nn.Module) -> str | None:
    for name, child in module.named_children():
        is_named = name == "act_fn" or ("act" in name and is_activation(child))
        if is_named or upstream_class(child).__name__ in _FUNCTIONS:
            return name
    return None


def _function_of(child: nn.Module, reader: Reader) -> str:
    name = reader.attribute(child, "__class__").__name__
    if name not in _FUNCTIONS:
        raise Unsupported(Code.MODULE, f"its activation is {name}, not SiLU or GELU")
    return "gelu_tanh" if name == "GELU" and reader.own(child, "approximate") == "tanh" else _FUNCTIONS[name]


@dataclass(frozen=True)
class Gating:
    # The child that we do not call. Without one, the forward calls a function.
    child: str | None = None
    function: str = "silu"
    # The names of attributes, which are read at each call. A slope comes with a shift of one, as in gpt-oss.
    limit: str | None = None
    slope: str | None = None
    packing: str = HALVES

    @property
    def gated_name(self) -> str:
        return "swiglu" if self.function == "silu" else "geglu"

    def check(self, module: nn.Module, reader: Reader) -> None:
        """Raise if the activation is no longer the one that was probed."""
        if self.child is not None:
            child = reader.child(module, self.child)
            if _function_of(child, reader) != self.function:
                raise Unsupported(
                    Code.REPLACED,
                    f"its activation is now {type(child).__name__}; patch again to have it probed",
                )
            check_skippable(child, "activation", reader)
        name = self.function.partition("_")[0]
        stock = reader.attribute(F, name)
        if not (is_stock(stock, F.__name__) or stock is IN_PYTORCH["gelu"]):
            raise warning(Code.REPLACED, f"F.{name} has been replaced, and the replacement runs")

    def read(self, module: nn.Module) -> Activation:
        limit = None if self.limit is None else getattr(module, self.limit)
        slope, shift = (None, None) if self.slope is None else (float(getattr(module, self.slope)), 1.0)
        return Activation(self.function, None if limit is None else float(limit), slope, shift, self.packing)

    def compare_activation(self, module: nn.Module) -> None:
        """Probe the activation alone, in float64: the two GELUs are too close for a module's probe."""
        if self.child is not None:
            x = torch.cat((torch.linspace(-6, 6, 49), torch.tensor([-90.0, 90.0]))).double()
            theirs = probe_copy(getattr(module, self.child)).forward(x.clone())
            if not torch.allclose(theirs, IN_PYTORCH[self.function](x), rtol=1e-7, atol=1e-7):
                raise Unsupported(Code.FORMULA, "its activation computes another formula than the kernel")

    def check_reads_no_other_setting(self, module: nn.Module, formula: Any) -> None:
        """Raise if `formula` reads another attribute, such as a dropout rate. A probe sees only one value."""
        settings = {name for name in vars(module) if not name.startswith("_")} - {self.limit, self.slope}
        if read := settings & names_used_by(formula):
            raise Unsupported(Code.FORMULA, f"its formula depends on {', '.join(sorted(read))}")

    def probe_children(self, module: nn.Module) -> dict[str, nn.Module]:
        return {} if self.child is None else {self.child: probe_copy(getattr(module, self.child))}

    def probe_settings(self) -> dict[str, float]:
        pairs = (self.limit, _PROBED["limit"]), (self.slope, _PROBED["alpha"])
        return {name: value for name, value in pairs if name is not None}


SILU = Gating()


def plain_gating(module: nn.Module, packing: str = HALVES) -> Gating:
    child = activation_child(module)
    function = "silu" if child is None else _function_of(getattr(module, child), Reader())
    return Gating(child, function, packing=packing)


def gatings_of(module: nn.Module, packing: str = HALVES) -> Iterator[Gating]:
    """The variants to probe. A module may have a limit or a slope that its forward ignores."""
    plain = plain_gating(module, packing)
    limits, slopes = ([*(name for name in vars(module) if name.endswith(end)), None] for end in _PROBED)
    for limit, slope in itertools.product(limits, slopes):
        yield Gating(plain.child, plain.function, limit, slope, packing)
