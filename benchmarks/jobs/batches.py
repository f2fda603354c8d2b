"""A job's seeded batches, which are the same for every contender."""

import math
import random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .job import Batch

IGNORED = -100
# The first ids, which no row holds.
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}

Row = dict[str, Tensor]


def lengths_of(batch: Batch, steps: int) -> list[list[int]]:
    draws = random.Random(0)

    def length() -> int:
        if not batch.sigma:
            return batch.longest
        drawn = round(draws.lognormvariate(math.log(batch.median), batch.sigma))
        return min(max(drawn, batch.shortest), batch.longest)

    return [[length() for _ in range(batch.rows)] for _ in range(steps)]


def rows_of(batch: Batch, steps: int, vocabulary: int) -> list[list[Row]]:
    generator = torch.Generator().manual_seed(0)

    def row(length: int) -> Row:
        tokens = torch.randint(len(SPECIAL_TOKENS), vocabulary, (length,), generator=generator)
        labels = tokens.clone()
        labels[: round(batch.prompt * length)] = IGNORED
        return {"input_ids": tokens, "labels": labels}

    return [[row(length) for length in lengths] for lengths in lengths_of(batch, steps)]


def right_padded(rows: list[Row]) -> Row:
    tokens = [row["input_ids"] for row in rows]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=IGNORED),
    }


def scored_tokens(batch: Row) -> Tensor:
    """The labels that a loss sees, whether the rows are padded or laid end to end. No row's first is one."""
    scored = batch["labels"] != IGNORED
    scored[:, 0] = False
    if "position_ids" in batch:
        scored &= batch["position_ids"] != 0
    return batch["labels"][scored].cpu()
