"""From the command's options to what is timed."""

import importlib.util
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...patching.report import report
from ...patching.table import NothingToSwap
from ..check.loading import BadModel, empty_model, read_config
from .timing.batches import Batch, lengths_of, tokens_of
from .timing.training import auto_class_of

LENGTH = 2048
# The fewest tokens of which one is scored.
SHORTEST = 2
WIDEST_SPREAD = 4.0
PADDING_TOLERANCE = 0.02
# Where a config sets no limit, the search for the longest row ends here.
MOST_LENGTH = 2**20


class Optimizer(NamedTuple):
    """Trainer's name for it, and its state for each weight: in copies of it, and in further bytes."""

    name: str
    copies: int = 0
    bytes: int = 0


OPTIMIZERS = {
    "adamw": Optimizer("adamw_torch_fused", copies=2),
    "adamw-8bit": Optimizer("adamw_bnb_8bit", bytes=2),
    "adafactor": Optimizer("adafactor"),
    "sgd": Optimizer("sgd"),
}


class BadPlan(Exception):
    """The model or an option cannot be timed. The message is for the user."""


@dataclass(frozen=True)
class Plan:
    name: str
    config: Any
    parameters: int
    batch: Batch
    # The batches, which each side takes twice.
    steps: int
    # Keywords of PEFT's `LoraConfig`. Without them, all weights are trained.
    lora: dict[str, Any]
    checkpointing: bool
    switches: dict[str, Any]
    notes: tuple[str, ...]
    qlora: bool = False
    optimizer: str = "adamw"
    # The GiB that each side may take.
    memory: float | None = None
    most_length: int = MOST_LENGTH


def padding_of(batch: Batch, steps: int) -> float:
    tokens = tokens_of(batch, steps)
    return 1 - tokens["real_tokens"] / tokens["padded_tokens"]


def batch_with(rows: int, longest: int, padding: float, steps: int) -> Batch:
    """Log-normal lengths up to `longest`, spread so that this share of all positions is padding."""
    if not padding:
        return Batch(rows, longest)

    def spread(sigma: float) -> Batch:
        # With so large a median, rounding and the limits leave the draws as they are.
        free = Batch(rows, 2**200, sigma, median=2.0**60)
        median = longest * free.median / max(map(max, lengths_of(free, steps)))
        return replace(free, longest=longest, median=median, shortest=SHORTEST)

    low, high = 0.0, WIDEST_SPREAD
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if padding_of(spread(middle), steps) < padding else (low, middle)
    reached = padding_of(spread(high), steps)
    if not math.isclose(reached, padding, abs_tol=PADDING_TOLERANCE):
        raise BadPlan(
            f"a batch of {rows} x {longest} cannot be {padding:.0%} padding, since it is padded only to its "
            f"longest row; the nearest is {reached:.0%}. Give a larger --batch-size or --length"
        )
    return spread(high)


def _read(name: str) -> tuple[Any, int]:
    """The config, and the count of parameters."""
    try:
        config = read_config(name)
        if auto_class_of(config) is None:
            raise BadPlan(f"{name} is of type {config.model_type!r}, which is no causal language model")
        model = empty_model(config)
        report(model)
    except (BadModel, NothingToSwap) as error:
        raise BadPlan(str(error)) from error
    return config, model.num_parameters()


def make_plan(
    name: str,
    *,
    rows: int,
    length: int | None,
    padding: float,
    steps: int,
    lora: dict[str, Any],
    checkpointing: bool,
    switches: dict[str, Any],
    qlora: bool,
    optimizer: str,
    memory: float | None,
) -> Plan:
    if (qlora or optimizer == "adamw-8bit") and importlib.util.find_spec("bitsandbytes") is None:
        raise BadPlan("--qlora and adamw-8bit need bitsandbytes: pip install bitsandbytes")
    if lora and importlib.util.find_spec("peft") is None:
        raise BadPlan("--lora needs PEFT: pip install peft")
    config, parameters = _read(name)
    notes = []
    if vars(config).pop("quantization_config", None):
        notes.append(f"its weights are quantised, and it is timed {'in NF4' if qlora else 'without that'}")
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if length is None:
        length = min(LENGTH, limit or LENGTH)
    elif limit is not None and length > limit:
        raise BadPlan(f"{name} takes at most {limit} tokens in a row, but --length is {length}")
    batch = batch_with(rows, length, padding, steps)
    described = name, config, parameters, batch, steps, lora, checkpointing, switches, tuple(notes)
    return Plan(*described, qlora, optimizer, memory, limit or MOST_LENGTH)
