"""What worked with version 0.1.0 still works. `write_files.py` tells where the files come from."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from support import DEVICE, launches
from torch.utils._pytree import tree_map_only
from write_files import parameters_of

import kernelgraft

HERE = Path(__file__).parent
SIGNATURES = json.loads((HERE / "signatures.json").read_text())
MODULES = [path.split(":")[1].removesuffix(".forward") for path in SIGNATURES if path.endswith(".forward")]


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"),
    reason="the release needed Transformers 5.17, whose stored arguments an older Trainer cannot use",
)
def test_a_released_program_runs(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(kernelgraft.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, HERE / "program.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-6000:]
    assert "the program ran to its end" in process.stdout


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_released_call_means_the_same(path):
    package, name = path.split(":")
    assert name.removesuffix(".forward") in pkgutil.resolve_name(package).__all__
    released, current = SIGNATURES[path], parameters_of(pkgutil.resolve_name(path))
    if released is None:
        return
    # A parameter that had no default may have gained one.
    required = {name for name, _, default in released if default is None}
    current = [[name, kind, None if name in required else default] for name, kind, default in current]
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    added = [parameter for parameter in current if parameter not in released]
    assert [name for name, kind, default in added if default is None and not kind.startswith("VAR")] == []


def test_released_training_arguments_load():
    arguments = torch.load(HERE / "training_args.bin", weights_only=False)
    assert type(arguments) is kernelgraft.TrainingArguments
    assert arguments.use_kernelgraft is True
    assert arguments.kernelgraft_config == {"rope": False, "strict": True}


@pytest.mark.parametrize("name", MODULES)
def test_a_released_module_loads_and_computes_the_same(name):
    module, arguments, expected = torch.load(HERE / "modules.pt", weights_only=False)[name]
    assert type(module) is getattr(kernelgraft.kernels, name)
    assert name in repr(module)
    with launches() as launched:
        found = module.to(DEVICE)(*tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), arguments))
    assert launched
    torch.testing.assert_close(found, expected, check_device=False)
