"""Loads the tokenizer, data and model that the options name, or stops with a message."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

import kernelgraft

from .architectures import ARCHITECTURES, NO_LORA
from .builtin_text import builtin_documents, builtin_tokenizer
from .data import DataError, Text, read_records
from .options import READING_OPTIONS
from .sequences import Sequences


def has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def load_tokenizer(options: Namespace) -> PreTrainedTokenizerBase:
    if not options.model:
        return builtin_tokenizer(ARCHITECTURES[options.architecture][options.size]["vocab_size"])
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_model_source(options.model))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load the tokenizer of --model {options.model}: {error}") from error
    if tokenizer.eos_token_id is None:
        raise SystemExit(f"error: the tokenizer of --model {options.model} has no end-of-text token.")
    if not tokenizer.tokenize("a"):  # What Transformers makes of a folder without the tokenizer's files.
        raise SystemExit(f"error: the tokenizer of --model {options.model} has no vocabulary.")
    return tokenizer


def load_sequences(options: Namespace, tokenizer: PreTrainedTokenizerBase) -> Sequences:
    source, notes = options.data or "Python's language reference", []
    how = {name: getattr(options, name) for name in READING_OPTIONS}
    try:
        records = read_records(source, notes, **how) if options.data else map(Text, builtin_documents())
        sequences = Sequences(tokenizer, options.sequence_length, options.train_on_prompts).add(records)
    except DataError as error:
        raise SystemExit("\n  note: ".join([f"error: {source}: {error}", *notes])) from error
    tokens = sum(len(row["input_ids"]) for row in sequences.rows)
    counts = f"{sequences.records:,} record(s), {len(sequences.rows):,} sequence(s), {tokens:,} tokens"
    PartialState().print(f"Data: {source}; {counts}", flush=True)
    for note in notes + sequences.notes:
        PartialState().print(f"  note: {note}", file=sys.stderr)
    return sequences


def load_model(options: Namespace, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype) -> PreTrainedModel:
    source = _model_source(options.model) if options.model else str((options.output / "base").resolve())
    if not options.model:
        sizes = ARCHITECTURES[options.architecture][options.size]
        ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        positions = max(options.sequence_length, 2048)
        config = AutoConfig.for_model(options.architecture, max_position_embeddings=positions, **sizes, **ids)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if not options.lora:
            return model
        # An adapter is useless without its base model, and a random one exists nowhere else.
        if PartialState().is_main_process:
            model.save_pretrained(source)
        PartialState().wait_for_everyone()
    try:
        if not options.qlora:
            return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        with kernelgraft.apply_kernels(quantize_experts=True):
            model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **_in_nf4(source, dtype))
        # The Trainer flag decides whether it is patched. Its experts stay in 4 bits.
        kernelgraft.apply_kernels(model).undo()
        return model
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load --model {options.model or source}: {error}") from error


def _in_nf4(source: str, dtype: torch.dtype) -> dict[str, Any]:
    # The layer that takes no adapter may be no plain matmul, and bitsandbytes would turn it into one.
    odd = NO_LORA.get(AutoConfig.from_pretrained(source).model_type)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=odd and ["lm_head", *(f".*{name}" for name in odd)],
    )  # fmt: skip
    return {"quantization_config": config, "device_map": {"": PartialState().device}}


def _model_source(name: str) -> str:
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        # An adapter records where its base model is, and should load from any working directory.
        return str(folder.resolve())
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise SystemExit(f"error: --model {name} is not a folder with a config.json, nor a hub name.")
    return name
