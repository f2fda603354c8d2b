"""The Trainer flag. Checkpoints pickle these classes in `training_args.bin`, so they must not move."""

import json
from dataclasses import dataclass, field
from typing import Any

import transformers

from . import trainer
from .table import SWITCHES, read_switches

# At import and not in `__post_init__`, which unpickled arguments skip.
trainer.install()


@dataclass
class KernelgraftArguments:
    """A mixin that gives any `TrainingArguments` class the flag. List it before that class."""

    use_kernelgraft: bool = field(
        default=False, metadata={"help": "Run the model on kernelgraft's Triton kernels."}
    )
    kernelgraft_config: dict[str, Any] | str | None = field(
        default=None,
        metadata={"help": f"A dict or JSON object that sets any of {', '.join(SWITCHES)} and strict."},
    )

    def __post_init__(self) -> None:
        config = self.kernelgraft_config
        if isinstance(config, str):
            try:
                config = self.kernelgraft_config = json.loads(config)
            except json.JSONDecodeError as error:
                raise ValueError(f"kernelgraft_config is not valid JSON: {error}") from error
        if config is not None:
            if not isinstance(config, dict):
                raise TypeError(f"kernelgraft_config must be a dict of switches, but got {config!r}")
            read_switches({name: value for name, value in config.items() if name != "strict"})
        super().__post_init__()  # type: ignore[misc]


@dataclass
class TrainingArguments(KernelgraftArguments, transformers.TrainingArguments):
    """`transformers.TrainingArguments` with `use_kernelgraft` and `kernelgraft_config`."""
