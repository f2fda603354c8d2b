"""Gathers records into token sequences of a limited length, and sequences into padded batches."""

from array import array
from collections.abc import Iterable

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from .data import DataError, Record, Text
from .data.records import count_with_lines
from .tokenising import special_tokens_around, tokenise_dialogue, tokenise_document

IGNORED = -100
TokenSequence = dict[str, list[int]]


class Sequences(torch.utils.data.Dataset):
    """Holds the tokens end to end in arrays, since Python's lists would take ten times the memory."""

    def __init__(self) -> None:
        self.records = 0
        self._tokens, self._learnt, self._ends = array("i"), bytearray(), array("q")

    def append(self, tokens: list[int], learnt: list[bool]) -> None:
        self._tokens.extend(tokens)
        self._learnt.extend(learnt)
        self._ends.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> TokenSequence:
        index = range(len(self))[index]
        span = slice(self._ends[index - 1] if index else 0, self._ends[index])
        tokens = self._tokens[span].tolist()
        labels = [
            token if learnt else IGNORED for token, learnt in zip(tokens, self._learnt[span], strict=True)
        ]
        return {"input_ids": tokens, "labels": labels}

    def __str__(self) -> str:
        return f"{self.records:,} record(s), {len(self):,} sequence(s), {len(self._tokens):,} tokens"


def make_sequences(
    records: Iterable[Record], tokenizer: PreTrainedTokenizerBase, max_length: int
) -> tuple[Sequences, list[str]]:
    """Returns the sequences, and notes for the user on what was cut or skipped."""
    sequences, special_tokens = Sequences(), special_tokens_around(tokenizer)
    unpacked, truncated, skipped, unmasked = [], [], [], []
    for record in records:
        sequences.records += 1
        if isinstance(record, Text):
            # Documents are joined and cut into equal sequences, so that none is truncated.
            for tokens in tokenise_document(record.text, tokenizer, *special_tokens):
                unpacked += tokens
                while len(unpacked) >= max_length:
                    sequences.append(unpacked[:max_length], [True] * max_length)
                    del unpacked[:max_length]
            continue

        tokens, learnt = tokenise_dialogue(record, tokenizer, max_length)
        if learnt is None:
            unmasked.append(record.line)
            learnt = [True] * len(tokens)
        if not any(learnt[1:max_length]):
            skipped.append(record.line)
            continue
        if len(tokens) > max_length:
            truncated.append(record.line)
        sequences.append(tokens[:max_length], learnt[:max_length])
    if len(unpacked) > 1:  # A single token would have nothing to predict.
        sequences.append(unpacked, [True] * len(unpacked))

    limit = f"--sequence-length {max_length}"
    if not sequences:
        raise DataError(f"no record's reply starts within {limit}. Raise it.", next(iter(skipped), None))
    notes = []
    if truncated:
        notes.append(f"truncated {count_with_lines('record', truncated)} to {limit}")
    if skipped:
        notes.append(f"skipped {count_with_lines('record', skipped)} whose prompt alone fills {limit}")
    if unmasked:
        notes.append(
            f"prompts count towards the loss in {count_with_lines('record', unmasked)}: "
            "the chat template rewrites earlier turns, so the replies cannot be located"
        )
    return sequences, notes


def pad_batch(sequences: list[TokenSequence], pad_token_id: int) -> dict[str, torch.Tensor]:
    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)

    input_ids = [sequence["input_ids"] for sequence in sequences]
    return {
        "input_ids": padded(input_ids, pad_token_id),
        "attention_mask": padded([[1] * len(row) for row in input_ids], 0),
        "labels": padded([sequence["labels"] for sequence in sequences], IGNORED),
    }
