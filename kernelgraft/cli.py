"""The `kernelgraft` command."""

import argparse
import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .commands.run.command import SETTINGS, run
from .kernels.runtime.device import INTERPRETED, kernel_device
from .patching.table import AUTO, BUDGET, FP8, OFFLOAD, QUANTIZE_EXPERTS, SWITCHES

LORA_RANK = 16
MODEL_HELP = "a hub name, a model's folder or a config.json"


def _number(kind: type, expected: str, is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if is_valid(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, but got {text!r}")

    return read


def _budget(text: str) -> float | str:
    return (
        AUTO if text == AUTO else _number(float, f"zero or more GiB, or {AUTO}", lambda gib: gib >= 0)(text)
    )


_memory = _number(float, "more than zero GiB", lambda gib: 0 < gib < math.inf)
_count = _number(int, "a whole number above 0", lambda count: count > 0)
_length = _number(int, "2 or more tokens", lambda count: count > 1)
_share = _number(float, "a share from 0 to below 1, such as 0.5", lambda share: 0 <= share < 1)


def _add_switches(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("switches", "As in apply_kernels. Most are on by default.")
    for name in SWITCHES:
        option = name.replace("_", "-")
        if name == BUDGET:
            text = (
                "keep this much of what checkpointing would recompute, or with auto what fits (default: none)"
            )
            group.add_argument(f"--{option}", dest=f"switch_{name}", type=_budget, metavar="GIB", help=text)
        elif name == OFFLOAD:
            text = "always take the leanest memory plan, or never use the host (default: as a batch needs)"
            group.add_argument(
                f"--{option}", dest=f"switch_{name}", action=argparse.BooleanOptionalAction, help=text
            )
        elif name == FP8:
            text = "run the decoder's linear layers in fp8, on sm_89 and later (default: off)"
            group.add_argument(
                f"--{option}", dest=f"switch_{name}", action="store_true", default=None, help=text
            )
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
    parser.add_argument("--strict", action="store_true", help="fail where a required kernel is left out")
    parser.add_argument(
        "--quantize-experts", action="store_true", help="have load_in_4bit quantise the experts too"
    )
    _add_switches(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    parser.set_defaults(error=parser.error)


def _add_bench(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time a model's training on this GPU, patched and unpatched",
        description="Measure tokens a second and peak memory under Trainer on one GPU, patched and "
        "unpatched. It reads only the config, and trains random weights on random tokens. Without a GPU it "
        "estimates the memory.",
        epilog="exit status: 0 timed, 1 a side failed or the patched one ran out of memory, "
        "2 bad model or options, 3 no GPU, so only an estimate",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add(
        "--batch-size",
        type=_count,
        metavar="ROWS",
        help="the rows of a batch (default: 4, or 1 with --longest)",
    )
    add("--length", type=_length, metavar="TOKENS", help="of the longest row (default: 2048, if it fits)")
    add("--padding", type=_share, default=0.0, metavar="SHARE", help="as 0.6 for chats (default: full rows)")
    add("--lora", action="store_true", help="train LoRA adapters, and not all weights")
    add("--lora-rank", type=_count, metavar="RANK", help=f"implies --lora (default: {LORA_RANK})")
    add("--lora-targets", metavar="NAMES", help="as q_proj,v_proj; implies --lora (default: all-linear)")
    add(
        "--qlora",
        action="store_true",
        help="put the weights in NF4, and the patched side's experts; implies --lora",
    )
    add(
        "--optimizer",
        choices=("adamw", "adamw-8bit", "adafactor", "sgd"),
        default="adamw",
        help="(default: adamw)",
    )
    add("--memory", type=_memory, metavar="GIB", help="let PyTorch take only this much, as on a smaller card")
    add("--longest", action="store_true", help="search for the longest row that fits, and time that")
    add("--checkpointing", action="store_true", help="recompute activations in the backward pass")
    add("--steps", type=_count, help="to warm up with, and then to time (default: 12, or 1 with --longest)")
    add("--json", action="store_true", help="print the result as JSON")
    _add_switches(parser)
    parser.set_defaults(error=parser.error)


def _bench(options: argparse.Namespace) -> int:
    from .commands.bench.command import bench

    if options.longest and (options.length or options.padding):
        options.error("--longest searches over full rows, and so takes no --length or --padding")
    lora = {}
    if options.lora or options.qlora or options.lora_rank or options.lora_targets:
        rank, targets = options.lora_rank or LORA_RANK, options.lora_targets or "all-linear"
        names = targets if targets == "all-linear" else [name.strip() for name in targets.split(",")]
        lora = {"r": rank, "lora_alpha": rank, "target_modules": names}
    return bench(
        options.model,
        options.json,
        options.longest,
        rows=options.batch_size or (1 if options.longest else 4),
        length=options.length,
        padding=options.padding,
        steps=options.steps or (1 if options.longest else 12),
        lora=lora,
        checkpointing=options.checkpointing,
        switches=_switches(options),
        qlora=options.qlora,
        optimizer=options.optimizer,
        memory=options.memory,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernelgraft", description="Triton kernels for Transformers models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_check(commands)
    _add_run(commands)
    _add_bench(commands)
    return parser


def _in_the_interpreter(arguments: Sequence[str]) -> int:
    """Run the command again in Triton's interpreter, which cannot be chosen once Triton is imported."""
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
        return run(
            words, _switches(options) | {"strict": options.strict, QUANTIZE_EXPERTS: options.quantize_experts}
        )
    # Inside `kernelgraft run`, these would otherwise find their plain models patched.
    os.environ.pop(SETTINGS, None)
    if options.command == "bench":
        return _bench(options)
    if kernel_device() is None and not INTERPRETED:
        return _in_the_interpreter(arguments)
    from .commands.check.command import check

    return check(options.model)
