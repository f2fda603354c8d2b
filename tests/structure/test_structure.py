"""The package's layers, and where private API may be used."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import kernelgraft

ROOT = Path(kernelgraft.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
LAYERS = (
    "commands",
    "models",
    "trainer",
    "verify",
    "patching",
    "step",
    "swaps",
    "graft",
    "tracking",
    "kernels",
)
# Transformers', PEFT's and Python's own. A name that a class of ours sets is ours.
NOT_PYTORCHS = {
    "_replace",
    "_asdict",
    "_fields",
    "_reconstructor",
    "_from_config",
    "_model_mapping",
    "_attn_implementation",
    "_prefill",
    "_update_model_kwargs_for_generation",
}


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imports(path):
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    found = [alias.name for node in nodes(path, ast.Import) for alias in node.names]
    for node in nodes(path, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        found += [f"{source}.{alias.name}" for alias in node.names]
    return found


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_layers(layer):
    above = tuple(f"kernelgraft.{name}." for name in LAYERS[: LAYERS.index(layer)])
    above += ("transformers",) * (layer == "kernels") + ("kernelgraft.kernels.ops.",) * (
        layer in ("graft", "tracking")
    )
    # Stored pickles name this file, so it cannot move up to the trainer's.
    paths = [path for path in (ROOT / layer).rglob("*.py") if path != ROOT / "patching" / "arguments.py"]
    assert paths
    assert not [(path.name, name) for path in paths for name in imports(path) if name.startswith(above)]


def test_private_api_is_used_in_one_file_for_each_library():
    def uses(path):
        attributes = nodes(path, ast.Attribute)
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in nodes(path, ast.FunctionDef)}
        own |= {node.target.id for node in nodes(path, ast.AnnAssign) if isinstance(node.target, ast.Name)}
        private = (
            {node.attr for node in attributes if is_private(node.attr)} - own - NOT_PYTORCHS - {"_restore"}
        )
        for name in imports(path):
            library, *inner = name.split(".")
            if library in ("torch", "triton") and (any(map(is_private, inner)) or "backends" in inner):
                private.add(name)
        return private

    assert {path.name: uses(path) for path in FILES if uses(path)}.keys() == {
        "torch_private.py",
        "triton_private.py",
    }


def test_grafts_files_import_each_other_in_no_circle():
    names = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in FILES}
    needs = {
        name: {part for imported in imports(path) for part in (imported, imported.rpartition(".")[0])}
        for name, path in names.items()
        if name.startswith("kernelgraft.graft.")
    }
    graphlib.TopologicalSorter(needs).prepare()
