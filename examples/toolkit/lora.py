"""Adds PEFT's LoRA adapters to every linear layer that can take one."""

from transformers import PreTrainedModel

from .architectures import NO_LORA


def add_lora(model: PreTrainedModel, rank: int) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model  # Only --lora needs PEFT.

    if model.config.model_type == "reformer":  # Its reversible layers take their gradients from the input's.
        model.enable_input_require_grads()
    settings = {"r": rank, "lora_alpha": 2 * rank, "exclude_modules": NO_LORA.get(model.config.model_type)}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings))
