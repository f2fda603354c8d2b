"""The command line of finetune.py, whose options for the model grpo.py shares."""

import argparse
import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from .architectures import ARCHITECTURES, SIZES
from .data import FORMATS

DEFAULTS = {
    "tiny": {"steps": 30, "batch_size": 4, "sequence_length": 64, "learning_rate": 3e-3},
    "small": {"steps": 100, "batch_size": 8, "sequence_length": 1024, "learning_rate": 3e-4},
    "pretrained": {"steps": 100, "batch_size": 4, "sequence_length": 512, "learning_rate": 2e-5},
}
LORA_LEARNING_RATE = 2e-4
NEEDED_PACKAGES = {"qlora": "bitsandbytes", "lora": "peft", "compare": "matplotlib", "data": "chardet"}
READING_OPTIONS = ("columns", "data_format", "encoding", "split", "subset")


def parse_options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _make_parser()
    options = parser.parse_args(argv)

    for name in READING_OPTIONS:
        if options.data is None and getattr(options, name):
            parser.error(f"--{name.replace('_', '-')} describes the data given with --data")
    settle_model_options(parser, options)
    return options


def settle_model_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Checks the options, and fills in the defaults that depend on the model."""
    if options.model and (options.architecture or options.size):
        parser.error("--architecture and --size describe a built-in model; drop them or --model")
    options.lora |= options.qlora
    for flag, package in NEEDED_PACKAGES.items():
        if getattr(options, flag, None) and importlib.util.find_spec(package) is None:
            parser.error(f"--{flag} needs {package}: pip install {package}")

    defaults = DEFAULTS["pretrained"] | ({"learning_rate": LORA_LEARNING_RATE} if options.lora else {})
    if not options.model:
        defaults = {"architecture": "nemotron", "size": "tiny", **DEFAULTS[options.size or "tiny"]}
    unset = {name for name, value in vars(options).items() if value is None}
    vars(options).update({name: defaults[name] for name in unset & defaults.keys()})


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a hub name or a folder (default: a built-in model with random weights)")
    add("--architecture", choices=ARCHITECTURES, help="of the built-in model (default: nemotron)")
    add("--size", choices=SIZES, help="of the built-in model: tiny for a CPU (default), small for a GPU")
    add("--lora", action="store_true", help="train LoRA adapters on every linear layer but the head")
    add("--qlora", action="store_true", help="as --lora, over weights in bitsandbytes' NF4, experts too")
    add("--lora-rank", type=at_least(1), default=16, metavar="N", help="default: %(default)s")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model with kernelgraft.")
    add_model_options(parser)

    add = parser.add_argument_group("data").add_argument
    sources = "a text, JSONL, CSV or Parquet file, a data set's folder, or its hub name"
    add("--data", metavar="SOURCE", help=f"{sources} (default: Python's language reference)")
    add("--split", metavar="NAME", help="of a data set that has splits (default: train)")
    add("--subset", metavar="NAME", help="of a data set that has several, such as main in openai/gsm8k")
    add("--columns", nargs="+", metavar="NAME", help="a text or chat field, or the prompt's and the reply's")
    add("--data-format", choices=FORMATS, help="default: from the file's name")
    add("--encoding", help="default: detected from the file's bytes")
    add("--train-on-prompts", action="store_true", help="learn whole chats and pairs, and not only replies")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=at_least(1), metavar="N", help=_defaults_of("steps"))
    add("--batch-size", type=at_least(1), metavar="N", help="per device; " + _defaults_of("batch_size"))
    add("--sequence-length", type=at_least(2), metavar="N", help=_defaults_of("sequence_length"))
    rates = f"{_defaults_of('learning_rate')} ({LORA_LEARNING_RATE} with --lora)"
    add("--learning-rate", type=positive_number, metavar="RATE", help=rates)
    add("--accumulation", type=at_least(1), default=1, metavar="N", help="batches per step (default: 1)")
    add("--gradient-checkpointing", action="store_true", help="recompute activations to save memory")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: %(default)s")
    add("--output", type=Path, default="outputs/finetune", metavar="FOLDER", help="default: %(default)s")

    add = parser.add_argument_group("kernelgraft").add_argument
    add("--compare", action="store_true", help="also train unpatched, and plot both loss curves")
    add("--fp8", action="store_true", help="run the decoder's linear layers in fp8, where that gains")
    add("--without", nargs="+", default=[], metavar="SWITCH", help="kernels to leave out, such as fused_loss")
    return parser


def _defaults_of(name: str) -> str:
    return "default: " + ", ".join(f"{values[name]} {kind}" for kind, values in DEFAULTS.items())


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above zero and finite")
    return float(text)
