"""The Trainer flag. Checkpoints pickle these classes in `training_args.bin`, so they must not move."""

import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import transformers

from ..graft.libraries import trl
from ..trainer import flag as trainer
from ..trainer.first_batch import VERIFY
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
        metadata={
            "help": f"A dict or JSON object that sets any of {', '.join(SWITCHES)}, strict and verify."
        },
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
            read_switches({name: value for name, value in config.items() if name not in ("strict", VERIFY)})
            for name in ("strict", VERIFY):
                if not isinstance(config.get(name, False), bool):
                    raise TypeError(
                        f"kernelgraft_config: {name} must be true or false, but is {config[name]!r}"
                    )
        super().__post_init__()  # type: ignore[misc]


def _advice_for_trl(arguments: object) -> str | None:
    """What to tell the user, if a TRL trainer that needs its own config called a method of `arguments`."""
    config = trl.config_in_place_of(arguments, inspect.currentframe().f_back.f_back)  # type: ignore[union-attr]
    return config and (
        f"This trainer needs TRL's {config}, not kernelgraft.TrainingArguments. Give it the flag with "
        f"the mixin: `@dataclass class Config(kernelgraft.KernelgraftArguments, {config}): pass`"
    )


@dataclass
class TrainingArguments(KernelgraftArguments, transformers.TrainingArguments):
    """`transformers.TrainingArguments` with `use_kernelgraft` and `kernelgraft_config`."""

    def to_dict(self) -> dict[str, Any]:
        # TRL's SFTTrainer would build its config from this, and fail on the flag.
        if advice := _advice_for_trl(self):
            raise TypeError(advice)
        return super().to_dict()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if advice := _advice_for_trl(self):
                raise AttributeError(f"There is no {name}. {advice}")
            # Again, for the usual error, which may come from inside a property.
            return object.__getattribute__(self, name)
