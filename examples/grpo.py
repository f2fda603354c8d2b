"""Trains a language model to answer sums with the number alone, with TRL's GRPO and kernelgraft's flag.

    python examples/grpo.py
    python examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --lora

docs/example.md describes the options.
"""

import argparse
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate import PartialState
from datasets import Dataset
from toolkit.interpreter import describe_device
from toolkit.loading import has_bf16, load_model, load_tokenizer
from toolkit.lora import add_lora
from toolkit.options import add_model_options, at_least, positive_number, settle_model_options
from toolkit.output import make_output_folder, save_checkpoint
from transformers import PreTrainedTokenizerBase, set_seed

import kernelgraft

PROMPTS, REPLIES = 2, 8
# TRL gives the reply to a chat as a list of turns.
Reply = str | list[dict[str, str]]


@dataclass
class Config(kernelgraft.KernelgraftArguments, trl.GRPOConfig):
    pass


def parse_options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_model_options(parser)
    add = parser.add_argument
    add("--steps", type=at_least(1), default=60, metavar="N", help="default: %(default)s")
    add(
        "--reply-length", dest="sequence_length", type=at_least(1), default=32, metavar="N",
        help="the most tokens of a reply (default: %(default)s)",
    )  # fmt: skip
    add("--learning-rate", type=positive_number, metavar="RATE", help="default: by the model")
    add("--without", nargs="+", default=[], metavar="SWITCH", help="what to leave out, such as generate")
    add("--output", type=Path, default="outputs/grpo", metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args(argv)
    settle_model_options(parser, options)
    return options


def sums(count: int, tokenizer: PreTrainedTokenizerBase) -> Dataset:
    draws = random.Random(0)

    def record() -> dict[str, Any]:
        first, second = draws.randrange(50), draws.randrange(50)
        question = f"What is {first} + {second}?"
        prompt = [{"role": "user", "content": question}] if tokenizer.chat_template else question
        return {"prompt": prompt, "answer": str(first + second)}

    return Dataset.from_list([record() for _ in range(count)])


def text_of(reply: Reply) -> str:
    return reply if isinstance(reply, str) else reply[0]["content"]


def correct(completions: list[Reply], answer: list[str], **_: Any) -> list[float]:
    """1 for a reply whose last number is the sum."""
    pairs = zip(map(text_of, completions), answer, strict=True)
    return [float(re.findall("[0-9]+", reply)[-1:] == [total]) for reply, total in pairs]


def digits(completions: list[Reply], **_: Any) -> list[float]:
    """The share of a reply's characters that are digits. A model that cannot add yet still learns this."""
    return [len(re.findall("[0-9]", reply)) / max(len(reply), 1) for reply in map(text_of, completions)]


def main(options: argparse.Namespace) -> trl.GRPOTrainer:
    process = PartialState(cpu=not torch.cuda.is_available())
    process.print(f"Device: {describe_device()}")
    make_output_folder(options)
    set_seed(0)
    tokenizer = load_tokenizer(options)
    model = load_model(options, tokenizer, torch.bfloat16 if has_bf16() and options.lora else torch.float32)
    if options.lora:
        model = add_lora(model, options.lora_rank)
    try:
        config = Config(
            str(options.output), use_kernelgraft=True,
            kernelgraft_config=dict.fromkeys(options.without, False),
            per_device_train_batch_size=PROMPTS * REPLIES, num_generations=REPLIES,
            max_completion_length=options.sequence_length, max_steps=options.steps,
            learning_rate=options.learning_rate, bf16=has_bf16(), use_cpu=not torch.cuda.is_available(),
            logging_steps=max(options.steps // 6, 1), save_strategy="no", report_to="none",
        )  # fmt: skip
        data = sums(PROMPTS * options.steps * process.num_processes, tokenizer)
        trainer = trl.GRPOTrainer(model, [correct, digits], config, data, processing_class=tokenizer)
    except (ValueError, TypeError) as error:  # A model with nothing to swap, or an unknown switch.
        raise SystemExit(f"error: {error}") from error
    seconds = trainer.train().metrics["train_runtime"]

    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    process.print(f"\n{kernelgraft.report(model)}\n\nResult: {seconds / options.steps:.2f} s a step")
    for name in ("correct", "digits"):
        process.print(f"  {name}:", " -> ".join(f"{entry[f'rewards/{name}/mean']:.2f}" for entry in logs))
    save_checkpoint(trainer, options)
    return trainer


if __name__ == "__main__":
    main(parse_options())
