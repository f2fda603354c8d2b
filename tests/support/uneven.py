"""Twenty steps in which two ranks get different batches, and so decide differently."""

import torch

from support.models import PAD
from support.steps import collate

# The lengths of a batch's rows.
SHORT, MEDIUM, LONG, FULL = (20, 5, 11), (50, 30, 21), (110, 70, 40), (24, 24, 24)
# Rows that begin alike, and rows without a label.
SHARED, UNLABELLED = (40, 33, 36), (9, 17, 4)
# Only the second rank has this batch, and its bucket is new there.
UNCAPTURED = (70, 50, 30)
# A job is to replay every batch but `LONG`.
MOST_REPLAYED = 192
BATCHES = [
    (SHORT, FULL), (SHORT, LONG), (MEDIUM, SHORT), (LONG, SHORT), (FULL, MEDIUM),
    (SHARED, MEDIUM), (SHORT, UNLABELLED), (LONG, SHARED), (UNLABELLED, LONG), (SHORT, SHORT),
    (MEDIUM, FULL), (SHARED, SHORT), (LONG, MEDIUM), (SHORT, SHARED), (FULL, FULL),
    (MEDIUM, UNCAPTURED), (SHORT, SHORT), (LONG, MEDIUM), (SHARED, LONG), (MEDIUM, SHORT),
]  # fmt: skip
# One record is one batch, and the ranks take them in turn.
RECORDS = [{"input_ids": index} for index in range(2 * len(BATCHES))]


def lengths_of(index):
    return BATCHES[index // 2][index % 2]


def batch_at(index):
    lengths, generator = lengths_of(index), torch.Generator().manual_seed(index)
    tokens = torch.randint(3, PAD, (len(lengths), max(lengths)), generator=generator)
    if lengths is SHARED:
        tokens[:, :30] = tokens[0, :30]
    rows = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    batch = collate([{"input_ids": row, "labels": row} for row in rows])
    if lengths is UNLABELLED:
        batch["labels"].fill_(-100)
    return batch
