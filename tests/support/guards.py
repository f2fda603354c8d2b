"""A patched model whose parts are already recognised, beside its unpatched copy."""

import functools
from collections import Counter

import pytest

from kernelgraft import apply_kernels, report
from support.models import LLAMA, REFUSED, with_lora
from support.steps import a_batch, unpatched_copy

warns_of_a_fallback = functools.partial(pytest.warns, UserWarning, match="kernelgraft: .* cannot use its")
warns_when_patching = functools.partial(pytest.warns, UserWarning, match="kernelgraft left kernels out")


def warmed(row=LLAMA, lora=None, eager=False, switches=None, **changes):
    """A strictly patched model whose parts are recognised, and its unpatched copy."""
    model = row.build(**row.shallow | changes, use_cache=False)
    if eager:
        model.set_attn_implementation("eager")
    model = model if lora is None else with_lora(model, **lora)
    apply_kernels(model, strict=True, **switches or {})
    model(**a_batch(1))
    return model, unpatched_copy(model)


def assert_alike(found, expected):
    """These faults are off by tenths. The convergence tests hold the kernels to their rounding."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 1e-3 * value.norm() + 1e-7, name


def layer_of(model):
    return model.get_decoder().layers[0]


def codes_left(model):
    """The switch and the code of each kernel that is left out."""
    return [(entry.switch, entry.code) for entry in report(model).left]


def left_unexpectedly(model):
    """The report's entries for kernels that are left out, but for modules that the probes always refuse."""
    return [entry for entry in report(model).left if not entry.module_class.endswith(REFUSED)]


def codes_of_calls(model, switch):
    """How many calls fell back under `switch`, by code."""
    found = report(model)
    return sum((e.fallback_codes for e in found.swapped + found.left if e.switch == switch), Counter())


def left_besides_linear_layers(model):
    """By switch, why a kernel is left out, other than that linear layers are called one by one."""
    left = [entry for entry in report(model).left if entry.switch not in ("attention", "lora")]
    return {entry.switch: entry.reason for entry in left if not entry.reason.startswith("the grouping")}
