"""Make Accelerate run each stack on CPUs over gloo, or on one GPU. It expects several accelerators."""

import os
from typing import Any

import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


def allow_ddp_in_one_process() -> None:
    PartialState.use_distributed = property(lambda self: True)


def allow_gloo_on_cpus() -> None:
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def allow_resuming_on_cpus() -> None:
    """Accelerate 1.15 names a rank's device cpu:0, to which `torch.load` cannot map the optimizer's state."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def allow_fsdp_on_cpus() -> None:
    init = AcceleratorState.__init__

    def init_with_fsdp(self: Any, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = init_with_fsdp


def allow_deepspeed_on_cpus() -> None:
    """`use_cpu` would turn DeepSpeed off, so the CPU has to pass for an accelerator."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    allow_gloo_on_cpus()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
