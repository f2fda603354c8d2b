"""Stand-ins for the Hub's kernels, which Hugging Face's own `kernelize` sets."""

import functools
import importlib.metadata
import inspect
from collections import Counter

import pytest
import transformers

from kernelgraft.graft.classes import upstream_class
from support import DEVICE

# Where the Hub's kernels keep their code.
PATH = "/hub/build/torch-universal/layers.py"
STAND_IN = """
import torch

class Layer(torch.nn.Module):
    def forward(self, *args, **kwargs):
        calls[name] += 1
        return upstream_class(self).forward(self, *args, **kwargs)
"""
# By the name of the layer.
calls = Counter()


def import_kernels():
    # Transformers 5.6 would take the folder tests/kernels for the package.
    if (
        not any(importlib.metadata.distributions(name="kernels"))
        or not transformers.utils.is_kernels_available()
    ):
        pytest.skip("no release of Hugging Face's kernels package that this Transformers takes is installed")
    import kernels

    return kernels


@functools.cache
class Repository:
    """Its layer counts its calls, and computes what the unpatched module would."""

    def __init__(self, name, signature):
        namespace = {"__name__": "hub", "name": name, "calls": calls, "upstream_class": upstream_class}
        exec(compile(STAND_IN, PATH, "exec"), namespace)
        namespace["Layer"].forward.__signature__ = signature
        self.load = lambda: namespace["Layer"]


def kernelize(model, *names):
    """Set stand-ins for the named layers, or else for those that Transformers sets by default on a GPU."""
    kernels = import_kernels()
    if not names:
        defaults = transformers.integrations.hub_kernels.get_kernel_mapping_transformers()
        names = [name for name, devices in defaults.items() if "cuda" in devices]
    helpers = [helper for x in model.modules() for helper in vars(x).get("_kernel_funcs", {}).values()]
    mapping = {
        name: {DEVICE: Repository(name, inspect.signature(type(module).forward))}
        for module in (*model.modules(), *helpers)
        if (name := getattr(module, "kernel_layer_name", None)) in names
    }
    calls.clear()
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)
    return model
