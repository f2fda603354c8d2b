"""Fine-tunes a causal language model with the stock Trainer and kernelgraft's flag.

    python examples/finetune.py --compare
    python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora
    accelerate launch examples/finetune.py --size small

docs/example.md describes the options and the data formats.
"""

from argparse import Namespace
from copy import deepcopy

from toolkit.interpreter import describe_device, interpret_kernels_without_gpu
from toolkit.options import parse_options

# This must come before the imports below, which import Triton.
if __name__ == "__main__" and not parse_options().model:
    interpret_kernels_without_gpu()

import torch
from accelerate import PartialState
from toolkit.comparison import report_comparison
from toolkit.loading import has_bf16, load_model, load_sequences, load_tokenizer
from toolkit.lora import add_lora
from toolkit.monitoring import LossBar, Meter
from toolkit.output import make_output_folder, save_checkpoint
from toolkit.sequences import Sequences
from transformers import DataCollatorForSeq2Seq, ProgressCallback, Trainer, set_seed

import kernelgraft

# Newer versions of Transformers have renamed this argument, and warn about the old name.
RENAMED = hasattr(kernelgraft.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if RENAMED else "gradient_checkpointing"


def main(options: Namespace) -> None:
    process = PartialState(cpu=not torch.cuda.is_available())
    process.print(f"Device: {describe_device()}")
    make_output_folder(options)
    sequences = load_sequences(options, load_tokenizer(options))

    patched = train(options, sequences, use_kernelgraft=True)
    if options.compare:
        unpatched = train(options, sequences, use_kernelgraft=False)
        if process.is_main_process:
            report_comparison(patched, unpatched, options.output)


def train(options: Namespace, sequences: Sequences, *, use_kernelgraft: bool) -> Meter:
    tokenizer, on_gpu, bf16 = sequences.tokenizer, torch.cuda.is_available(), has_bf16()

    meter = Meter(options.steps)
    set_seed(options.seed)
    # Small updates vanish in bf16 weights, so only frozen ones are kept in it.
    model = load_model(options, tokenizer, torch.bfloat16 if bf16 and options.lora else torch.float32)
    if options.lora:
        model = add_lora(model, options.lora_rank)

    # The saved tokenizer keeps its own way of padding, or its lack of one.
    padder = deepcopy(tokenizer)
    padder.pad_token, padder.padding_side = tokenizer.eos_token, "right"
    switches = {"fp8": options.fp8} | dict.fromkeys(options.without, False)
    try:
        arguments = kernelgraft.TrainingArguments(
            str(options.output), use_kernelgraft=use_kernelgraft,
            kernelgraft_config=switches if use_kernelgraft else None,
            max_steps=options.steps, warmup_steps=options.steps // 10, learning_rate=options.learning_rate,
            per_device_train_batch_size=options.batch_size, gradient_accumulation_steps=options.accumulation,
            seed=options.seed, bf16=bf16, use_cpu=not on_gpu, ddp_find_unused_parameters=False,
            include_num_input_tokens_seen="non_padding", logging_steps=1, logging_nan_inf_filter=False,
            disable_tqdm=False, save_strategy="no", report_to="none",
            **{CHECKPOINTING: options.gradient_checkpointing},
        )  # fmt: skip
        collator = DataCollatorForSeq2Seq(padder)
        trainer = Trainer(model, arguments, collator, sequences, processing_class=tokenizer)
    except (ValueError, TypeError) as error:  # A model with nothing to swap, or an unknown switch.
        raise SystemExit(f"error: {error}") from error
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(LossBar(meter))

    say = trainer.accelerator.print
    size = f"{trainer.get_num_trainable_parameters():,} of {model.num_parameters():,} parameters"
    say(f"\nTraining {model.config.model_type} {'patched' if use_kernelgraft else 'unpatched'}: {size}")
    trainer.train()

    if use_kernelgraft:
        say(f"\n{kernelgraft.report(model)}\n\nResult: {meter}")
        save_checkpoint(trainer, options)
    return meter


if __name__ == "__main__":
    main(parse_options())
