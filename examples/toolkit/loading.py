"""Loads the tokenizer, data and model that the options name, or stops with a message."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .architectures import ARCHITECTURES, NO_LORA
from .builtin_text import builtin_documents, builtin_tokenizer
from .data import DataError, Text, read_records
from .saving import save_as_base_model
from .sequences import Sequences, make_sequences


def load_tokenizer(options: Namespace) -> PreTrainedTokenizerBase:
    if not options.model:
        return builtin_tokenizer(ARCHITECTURES[options.architecture][options.size]["vocab_size"])
    try:
        tokenizer = AutoTokenizer.from_pretrained(_model_source(options.model))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load the tokenizer of --model {options.model}: {error}") from error
    if tokenizer.eos_token_id is None:
        raise SystemExit(f"error: the tokenizer of --model {options.model} has no end-of-text token.")
    if not tokenizer.tokenize("a"):  # What Transformers makes of a folder without the tokenizer's files.
        raise SystemExit(f"error: the tokenizer of --model {options.model} has no vocabulary.")
    return tokenizer


def load_sequences(options: Namespace, tokenizer: PreTrainedTokenizerBase) -> Sequences:
    reading_notes: list[str] = []
    if options.data is None:
        source, records = "Python's language reference", map(Text, builtin_documents())
    else:
        source = options.data
        records = read_records(
            source, reading_notes, columns=options.columns, data_format=options.data_format,
            encoding=options.encoding, split=options.split, subset=options.subset,
        )  # fmt: skip
    try:
        sequences, notes = make_sequences(records, tokenizer, options.sequence_length)
    except DataError as error:
        raise SystemExit(f"error: {source}: {error}") from error

    process = PartialState()
    process.print(f"Data: {source}; {sequences}", flush=True)
    for note in reading_notes + notes:
        process.print(f"  note: {note}", file=sys.stderr)
    return sequences


def load_model(options: Namespace, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype) -> PreTrainedModel:
    if not options.model:
        config = AutoConfig.for_model(
            options.architecture,
            **ARCHITECTURES[options.architecture][options.size],
            max_position_embeddings=max(options.sequence_length, 2048),
            pad_token_id=tokenizer.pad_token_id,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if not options.lora:
            return model
        source = save_as_base_model(model, options.output / "base")
        if not options.qlora:
            return model
    else:
        source = _model_source(options.model)
    try:
        quantised = _in_nf4(source, dtype) if options.qlora else {}
        return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **quantised)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load --model {options.model or source}: {error}") from error


def _in_nf4(source: str, dtype: torch.dtype) -> dict[str, Any]:
    # The layers that take no adapter are no plain matmuls, and bitsandbytes would turn them into such.
    odd = NO_LORA.get(AutoConfig.from_pretrained(source).model_type)
    config = BitsAndBytesConfig(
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
