"""Fine-tunes a causal language model with the stock Trainer and kernelgraft's flag.

    python examples/finetune.py --compare
    python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora
    accelerate launch examples/finetune.py --size small

docs/example.md describes the options and the data formats.
"""

from argparse import Namespace
from functools import partial

from toolkit.interpreter import describe_device, interpret_kernels_without_gpu
from toolkit.options import parse_options

# This must come before the imports below, which import Triton.
if __name__ == "__main__" and not parse_options().model:
    interpret_kernels_without_gpu()

import torch
from accelerate import PartialState
from toolkit.architectures import NO_LORA
from toolkit.comparison import report_comparison
from toolkit.loading import load_model, load_sequences, load_tokenizer
from toolkit.monitoring import LossBar, Measurements, Meter, release_memory
from toolkit.saving import save_checkpoint
from toolkit.sequences import Sequences, pad_batch
from transformers import PreTrainedTokenizerBase, ProgressCallback, Trainer, set_seed

import kernelgraft

# Newer versions of Transformers have renamed this argument, and warn about the old name.
CHECKPOINTING_ARGUMENT = (
    "activation_checkpointing"
    if hasattr(kernelgraft.TrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing"
)


def main(options: Namespace) -> None:
    process = PartialState(cpu=not torch.cuda.is_available())
    process.print(f"Device: {describe_device()}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"error: cannot create --output {options.output}: {error.strerror}.") from error
    tokenizer = load_tokenizer(options)
    sequences = load_sequences(options, tokenizer)

    patched = train(options, tokenizer, sequences, use_kernelgraft=True)
    if options.compare:
        release_memory()
        unpatched = train(options, tokenizer, sequences, use_kernelgraft=False)
        if process.is_main_process:
            report_comparison(patched, unpatched, options.output)


def train(
    options: Namespace,
    tokenizer: PreTrainedTokenizerBase,
    sequences: Sequences,
    *,
    use_kernelgraft: bool,
) -> Measurements:
    on_gpu = torch.cuda.is_available()
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)

    set_seed(options.seed)
    # Small updates vanish in bf16 weights, so only frozen ones are kept in it.
    model = load_model(options, tokenizer, torch.bfloat16 if bf16 and options.lora else torch.float32)
    if options.lora:
        model = add_lora(model, options.lora_rank)

    meter, switches = Meter(), {"fp8": options.fp8} | dict.fromkeys(options.without, False)
    try:
        arguments = kernelgraft.TrainingArguments(
            use_kernelgraft=use_kernelgraft,
            kernelgraft_config=switches if use_kernelgraft else None,
            output_dir=str(options.output),
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            gradient_accumulation_steps=options.accumulation,
            learning_rate=options.learning_rate,
            warmup_steps=options.steps // 10,
            seed=options.seed,
            bf16=bf16,
            use_cpu=not on_gpu,
            ddp_find_unused_parameters=False,
            include_num_input_tokens_seen="non_padding",
            logging_steps=1,
            logging_nan_inf_filter=False,
            disable_tqdm=False,
            save_strategy="no",
            report_to="none",
            **{CHECKPOINTING_ARGUMENT: options.gradient_checkpointing},
        )
        trainer = Trainer(
            model=model,
            args=arguments,
            train_dataset=sequences,
            data_collator=partial(pad_batch, pad_token_id=tokenizer.eos_token_id),
            processing_class=tokenizer,
            callbacks=[meter],
        )
    except (ValueError, TypeError) as error:
        # A model with nothing to swap, or an unknown switch.
        raise SystemExit(f"error: {error}") from error
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(LossBar)

    say = trainer.accelerator.print
    size = f"{trainer.get_num_trainable_parameters():,} of {model.num_parameters():,} parameters"
    say(f"\nTraining {model.config.model_type} {'patched' if use_kernelgraft else 'unpatched'}: {size}")
    trainer.train()

    if use_kernelgraft:
        say(f"\n{kernelgraft.report(model)}\n\nResult: {meter.measurements}")
        checkpoint = options.output / ("adapter" if options.lora else "model")
        save_checkpoint(trainer, checkpoint)
        say(f"Saved {checkpoint}")
    return meter.measurements


def add_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model  # Only --lora needs PEFT.

    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear",
        exclude_modules=NO_LORA.get(model.config.model_type),
    )  # fmt: skip
    return get_peft_model(model, config)


if __name__ == "__main__":
    main(parse_options())
