"""What an install asks pip for, and what importing says where Triton will not do."""

import configparser
import importlib.metadata
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from support.processes import ROOT

from kernelgraft import installation
from kernelgraft.commands.bench.command import NO_GPU
from kernelgraft.commands.check.command import NOT_VERIFIED

CPU = {"torch": ["filelock"]}
ROCM = {"torch": ["filelock", 'triton-rocm==3.6.0; platform_system == "Linux"']}


def test_only_the_ascend_extra_asks_for_a_triton():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    wanted = [(extra, Requirement(line)) for extra, lines in lists.items() for line in lines.split()]
    ((extra, triton),) = [(extra, each) for extra, each in wanted if "triton" in each.name]
    assert (extra, str(triton)) == ("ascend", f"triton-ascend>={installation.OLDEST_TRITON}")


@pytest.mark.parametrize(
    ("triton", "installed", "cause", "command"),
    [
        (None, CPU, "cannot import it", "'triton>=3.6'"),
        (SimpleNamespace(__version__="3.5.1"), CPU, "3.5.1 is installed", "'triton>=3.6'"),
        (SimpleNamespace(), ROCM, "only its remains", "'triton-rocm==3.6.0'"),
        (None, {"torch": ["triton~=3.8.0"]}, "cannot import it", "'triton~=3.8.0'"),
        (None, CPU | {"torch_npu": []}, "cannot import it", "'triton-ascend>=3.6' --extra-index-url"),
        (SimpleNamespace(__version__="3.2.0"), CPU | {"triton-ascend": []}, "3.2.0", "'triton-ascend>=3.6'"),
    ],
)
def test_the_error_names_the_cause_and_the_right_package(triton, installed, cause, command, monkeypatch):
    def distributions(name):
        return [SimpleNamespace(requires=installed[name])] if name in installed else []

    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(importlib.metadata, "distributions", distributions)
    with pytest.raises(ImportError, match=f"{cause}.*pip install --force-reinstall {command}"):
        installation.require_triton()


def test_versions_are_compared_as_numbers():
    versions = ["3.6.0+git9844da95", "3.6.0.post2", "3.10.0rc1", "4.0"]
    assert [installation.release(version) for version in versions] == [(3, 6), (3, 6), (3, 10), (4, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "start"),
    [
        (["-c", "import kernelgraft.kernels", "kernelgraft"], 1, "ImportError"),
        (["-m", "kernelgraft", "check", "model"], NOT_VERIFIED, "error"),
        (["bin/kernelgraft", "bench", "model"], NO_GPU, "error"),
    ],
)
def test_that_error_comes_before_any_other(words, status, start, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '3.2.0'")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kernelgraft").write_text("from kernelgraft.cli import main")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])}
    line = [sys.executable, *words]
    process = subprocess.run(line, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr.splitlines()[-1].startswith(f"{start}: kernelgraft needs Triton 3.6 or later")
    assert process.returncode == status
