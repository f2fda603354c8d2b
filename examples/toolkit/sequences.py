"""Turns records into token sequences with labels, and sequences into padded batches."""

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from .data import Chat, DataError, Pair, Record, Text
from .data.records import count_with_lines

IGNORED = -100
TokenSequence = dict[str, list[int]]
Span = tuple[int, int]


def make_sequences(
    records: list[Record], tokenizer: PreTrainedTokenizerBase, max_length: int
) -> tuple[list[TokenSequence], list[str]]:
    """Returns the sequences, and notes for the user on what was cut or skipped."""
    sequences = _pack([record.text for record in records if isinstance(record, Text)], tokenizer, max_length)
    truncated, skipped, unmasked = [], [], []
    for record in records:
        if isinstance(record, Text):
            continue
        if isinstance(record, Pair) and not tokenizer.chat_template:
            input_ids, labels = _encode_plain_pair(record, tokenizer)
        else:
            text, replies = _render_chat(_as_chat(record), tokenizer)
            if replies is None:
                unmasked.append(record.line)
                replies = [(0, len(text))]
            input_ids, labels = _encode(text, replies, tokenizer, add_special_tokens=False)

        if all(label == IGNORED for label in labels[1:max_length]):
            skipped.append(record.line)
            continue
        if len(input_ids) > max_length:
            truncated.append(record.line)
        sequences.append({"input_ids": input_ids[:max_length], "labels": labels[:max_length]})

    limit = f"--sequence-length {max_length}"
    if not sequences:
        raise DataError(f"no record's reply starts within {limit}. Raise it.", records[0].line)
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


def _pack(documents: list[str], tokenizer: PreTrainedTokenizerBase, length: int) -> list[TokenSequence]:
    """Joins the documents and cuts them into equal pieces, so that none is truncated."""
    stream: list[int] = []
    for document in documents:
        stream += _ending_in_eos(tokenizer(document, verbose=False).input_ids, tokenizer)
    # A last piece of one token would have nothing to predict.
    pieces = [stream[start : start + length] for start in range(0, len(stream) - 1, length)]
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def _ending_in_eos(input_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return input_ids if input_ids[-1:] == [tokenizer.eos_token_id] else [*input_ids, tokenizer.eos_token_id]


def _encode_plain_pair(pair: Pair, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    separated = pair.prompt[-1].isspace() or pair.completion[0].isspace()
    prompt = pair.prompt if separated else pair.prompt + "\n"
    text = prompt + pair.completion
    input_ids, labels = _encode(text, [(len(prompt), len(text))], tokenizer, add_special_tokens=True)
    input_ids = _ending_in_eos(input_ids, tokenizer)
    return input_ids, [*labels[: len(input_ids) - 1], tokenizer.eos_token_id]


def _as_chat(record: Pair | Chat) -> Chat:
    if isinstance(record, Chat):
        return record
    turns = [{"role": "user", "content": record.prompt}, {"role": "assistant", "content": record.completion}]
    return Chat(turns, record.line)


def _render_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[Span] | None]:
    """The conversation as text, and where the assistant speaks in it if that can be told."""
    if not tokenizer.chat_template:
        fix = "Use an instruction-tuned model, or prompt and completion fields."
        raise DataError(f"this is a chat, but the tokenizer has no chat template. {fix}", chat.line)

    def render(turns: int, *, ask_for_reply: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                chat.messages[:turns], tokenize=False, add_generation_prompt=ask_for_reply
            )
        except TemplateError as error:
            raise DataError(f"the model's chat template refuses this chat: {error}", chat.line) from error

    text = render(len(chat.messages))
    replies = []
    for index, turn in enumerate(chat.messages):
        if turn["role"] == "assistant":
            before = render(index, ask_for_reply=True) if index else ""
            through = render(index + 1)
            if not (text.startswith(through) and through.startswith(before)):
                return text, None
            replies.append((len(before), len(through)))
    return text, replies


def _encode(
    text: str, learnt: list[Span], tokenizer: PreTrainedTokenizerBase, *, add_special_tokens: bool
) -> tuple[list[int], list[int]]:
    """Tokenises the text whole, since pieces tokenise differently, and labels the tokens in the spans."""
    tokens = tokenizer(
        text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
    )
    labels = [
        token if any(start < token_end <= end for start, end in learnt) else IGNORED
        for token, (_, token_end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
    ]
    return tokens.input_ids, labels
