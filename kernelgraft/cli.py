"""The `kernelgraft` command."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

from .kernels.runtime.device import INTERPRETED, kernel_device


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernelgraft", description="Triton kernels for Transformers models."
    )
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="show what would be patched in a model, and verify a shrunken copy",
        description="Show what would be patched in a model, and verify a shrunken copy on this machine. "
        "No weights are loaded. Put the output in a bug report.",
        epilog="exit status: 0 verified, 1 mismatch, 2 unreadable or unsupported model, 3 could not verify",
    )
    check.add_argument("model", metavar="MODEL", help="a hub name, a model's folder or a config.json")
    return parser


def _in_the_interpreter(arguments: Sequence[str]) -> int:
    """Importing this package has imported Triton, which reads the choice only then. So start again."""
    environment = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    status = subprocess.call([sys.executable, "-m", __package__, *arguments], env=os.environ | environment)
    # A process that a signal ended has a negative status.
    return status if status >= 0 else 128 - status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments)
    if kernel_device() is None and not INTERPRETED:
        return _in_the_interpreter(arguments)
    from .commands.check.command import check

    return check(options.model)
