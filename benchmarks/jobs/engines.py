"""Run a job as the only rank of DDP, FSDP2 or ZeRO, or under a `device_map`'s hooks.

That times what an engine costs a step beside its communication.
"""

import os
from typing import Any

import torch.distributed as dist

from kernelgraft.commands.bench.timing.training import training_device

ENGINES = DDP, FSDP2, ZERO2, ZERO3, DEVICE_MAP = "DDP", "FSDP2", "ZeRO-2", "ZeRO-3", "a device_map"
STAGES = {ZERO2: 2, ZERO3: 3}
# What `accelerate launch` would set.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
ONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
FOR_FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",
}
FROM_TRAINER = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def set_up(engine: str, model: Any) -> dict[str, Any]:
    """Prepare this process and the model. Returns the changes to the training arguments."""
    from accelerate import dispatch_model

    from .. import small_machine

    on_cpu = training_device() == "cpu"
    if engine == DEVICE_MAP:
        dispatch_model(model, {"": model.device}, force_hooks=True)
        return {}
    os.environ.update(ONE_RANK | (FOR_FSDP2 if engine == FSDP2 else {}))
    dist.init_process_group("gloo" if on_cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    if on_cpu:
        small_machine.allow_resuming_on_cpus()
        small_machine.allow_gloo_on_cpus()
    if engine in STAGES:
        if on_cpu:
            small_machine.allow_deepspeed_on_cpus()
        config = {"zero_optimization": {"stage": STAGES[engine]}, "bf16": {"enabled": True}}
        return {"deepspeed": config | dict.fromkeys(FROM_TRAINER, "auto"), "use_cpu": False}
    if on_cpu and engine == FSDP2:
        small_machine.allow_fsdp_on_cpus()
    small_machine.allow_ddp_in_one_process()
    return {"ddp_find_unused_parameters": False}


def check_ran(engine: str, trainer: Any) -> None:
    """Accelerate leaves an engine out in silence where it sees no use for one."""
    wrapped, weight = trainer.model_wrapped, trainer.model.get_output_embeddings().weight
    if engine in STAGES:
        ran = trainer.is_deepspeed_enabled and wrapped.zero_optimization_stage() == STAGES[engine]
    elif engine == DEVICE_MAP:
        ran = all(hasattr(x, "_hf_hook") for name, x in wrapped.named_modules() if name.endswith("mlp"))
    else:
        ran = hasattr(weight, "placements") if engine == FSDP2 else hasattr(wrapped, "reducer")
    if not ran:
        raise RuntimeError(f"the job did not run under {engine}")
