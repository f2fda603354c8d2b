"""Seeded batches of random tokens, which are the same for every side."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
# The first ids, which no row holds.
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}

Row = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """`rows` of `longest` tokens, or with `sigma`, of log-normal lengths and padded on the right."""

    rows: int
    longest: int
    sigma: float = 0.0
    median: float = 0.0
    shortest: int = 0
    # The share of each row, from its start, that is not scored.
    prompt: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.rows} uneven rows, sigma {self.sigma}" if self.sigma else f"{self.rows} x {self.longest}"
        )


def order_of(steps: int) -> list[int]:
    """The batches of both passes, and of the untimed step between them."""
    return [*range(steps), 0, *range(steps)]


def lengths_of(batch: Batch, steps: int) -> list[list[int]]:
    draws = random.Random(0)

    def length() -> int:
        if not batch.sigma:
            return batch.longest
        drawn = round(draws.lognormvariate(math.log(batch.median), batch.sigma))
        return min(max(drawn, batch.shortest), batch.longest)

    return [[length() for _ in range(batch.rows)] for _ in range(steps)]


def tokens_of(batch: Batch, steps: int) -> dict[str, float]:
    """The mean count of a step, without its padding and with it."""
    lengths = lengths_of(batch, steps)
    return {
        "real_tokens": sum(map(sum, lengths)) / steps,
        "padded_tokens": sum(len(rows) * max(rows) for rows in lengths) / steps,
    }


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
