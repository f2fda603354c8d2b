"""The `kernelgraft` command."""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from .commands.run.command import SETTINGS, run
from .kernels.runtime.device import INTERPRETED, kernel_device
from .patching.table import BUDGET, SWITCHES

MODEL_HELP = "a hub name, a model's folder or a config.json"


def _gib(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not amount >= 0:
        raise argparse.ArgumentTypeError(f"expected zero or more GiB, but got {text!r}")
    return amount


def _add_switches(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("switches", "As in apply_kernels. Each is on unless it is turned off.")
    for name in SWITCHES:
        option = name.replace("_", "-")
        if name == BUDGET:
            text = "keep this much of the activations that checkpointing would recompute (default: none)"
            group.add_argument(f"--{option}", dest=f"switch_{name}", type=_gib, metavar="GIB", help=text)
        else:
            group.add_argument(f"--no-{option}", dest=f"switch_{name}", action="store_false", default=None)


def _switches(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, f"switch_{name}") for name in SWITCHES}
    return {name: value for name, value in given.items() if value is not None}


def _add_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="show what would be patched in a model, and verify a shrunken copy",
        description="Show what would be patched in a model, and verify a shrunken copy on this machine. "
        "No weights are loaded. Put the output in a bug report.",
        epilog="exit status: 0 verified, 1 mismatch, 2 unreadable or unsupported model, 3 could not verify",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def _add_run(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a training command with the kernels on",
        usage="%(prog)s [OPTIONS] COMMAND...",
        description="Run a command with the kernels on, in every Transformers model that it or its child "
        "processes build. Our options go before the command.",
        epilog="exit status: the command's; 126 or 127 if it cannot be started",
        allow_abbrev=False,
    )
    parser.add_argument("--strict", action="store_true", help="fail where a kernel would be left out")
    _add_switches(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    parser.set_defaults(error=parser.error)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernelgraft", description="Triton kernels for Transformers models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_check(commands)
    _add_run(commands)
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
    if options.command == "run":
        words = options.words[1:] if options.words[:1] == ["--"] else options.words
        if not words:
            options.error("give a command, as in: kernelgraft run python train.py")
        return run(words, _switches(options) | {"strict": options.strict})
    # Inside `kernelgraft run`, these would otherwise find their plain models patched.
    os.environ.pop(SETTINGS, None)
    if kernel_device() is None and not INTERPRETED:
        return _in_the_interpreter(arguments)
    from .commands.check.command import check

    return check(options.model)
