"""Turns one record into tokens. A tokenizer takes 200 bytes a character, so it gets a little at a time."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from jinja2 import TemplateError
from transformers import BatchEncoding, PreTrainedTokenizerBase

from .data import Chat, DataError, Pair

# A piece ends before a space if it can, since tokenizers start a new token there anyway.
PIECE = re.compile(r".{1,16384}(?:\Z|(?<=\S)(?= ))|.{1,16384}", re.DOTALL)
# Cutting a text changes its last tokens, so this many more are made than are kept.
SPARE_TOKENS = 64

Turns = list[dict[str, str]]


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    tokens = tokenizer("a", return_special_tokens_mask=True)
    plain = [index for index, special in enumerate(tokens.special_tokens_mask) if not special]
    return tokens.input_ids[: plain[0]], tokens.input_ids[plain[-1] + 1 :]


def tokenise_document(
    text: str, tokenizer: PreTrainedTokenizerBase, before: list[int], after: list[int]
) -> Iterator[list[int]]:
    """Yields the tokens in pieces. The last is the end-of-text token."""
    tokens = before
    for piece in PIECE.finditer(text):
        yield tokens
        tokens = tokenizer(piece.group(), add_special_tokens=False, verbose=False).input_ids
    yield _ending_in_eos(tokens + after, tokenizer)


def tokenise_dialogue(
    record: Pair | Chat, tokenizer: PreTrainedTokenizerBase, max_length: int
) -> tuple[list[int], list[bool] | None]:
    """The tokens, and which belong to a reply if that can be told. Only the first max_length are exact."""
    if isinstance(record, Pair):
        if not tokenizer.chat_template:
            return _tokenise_plain_pair(record, tokenizer, max_length)
        turns = [
            {"role": "user", "content": record.prompt},
            {"role": "assistant", "content": record.completion},
        ]
        record = Chat(turns, record.line)
    if not tokenizer.chat_template:
        fix = "Use an instruction-tuned model, or prompt and completion fields."
        raise DataError(f"this is a chat, but the tokenizer has no chat template. {fix}", record.line)

    try:
        text = tokenizer.apply_chat_template(record.messages, tokenize=False)
        tokens = _tokenise_opening(text, tokenizer, max_length, add_special_tokens=False)
        kept = max((end for _, end in tokens.offset_mapping[:max_length]), default=0)
        bounds = _reply_bounds(record.messages, text, kept, tokenizer)
    except TemplateError as error:
        raise DataError(f"the model's chat template refuses this chat: {error}", record.line) from error
    return tokens.input_ids, None if bounds is None else _ends_within(bounds, tokens)


def _tokenise_plain_pair(
    pair: Pair, tokenizer: PreTrainedTokenizerBase, max_length: int
) -> tuple[list[int], list[bool]]:
    separated = pair.prompt[-1].isspace() or pair.completion[0].isspace()
    prompt = pair.prompt if separated else pair.prompt + "\n"
    text = prompt + pair.completion
    tokens = _tokenise_opening(text, tokenizer, max_length, add_special_tokens=True)
    input_ids = _ending_in_eos(tokens.input_ids, tokenizer)
    return input_ids, [*_ends_within([len(prompt), len(text)], tokens)[: len(input_ids) - 1], True]


def _tokenise_opening(
    text: str, tokenizer: PreTrainedTokenizerBase, max_length: int, *, add_special_tokens: bool
) -> BatchEncoding:
    """Prompt and reply are tokenised together, since apart they would give other tokens."""
    wanted = max_length + SPARE_TOKENS
    characters = 6 * wanted
    while True:
        tokens = tokenizer(
            text[:characters],
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            verbose=False,
        )
        if characters >= len(text) or len(tokens.input_ids) >= wanted:
            return tokens
        characters *= 2


def _reply_bounds(turns: Turns, text: str, kept: int, tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """Where each reply starts and ends in the rendered chat, as far as its first `kept` characters."""

    def render(turns: Turns, *, ask_for_reply: bool = False) -> str:
        if not turns:
            return ""
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask_for_reply)

    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    bounds: list[int] = []
    turns_done = position = 0
    for reply in replies:
        if position >= kept:
            break
        # Rendering all that comes before each reply would be quadratic, so the first exchange stands in for
        # it. Only a template that counts its turns then disagrees with the text, and needs the whole history.
        first_exchange = (replies[0] + 1, bounds[1]) if bounds else (0, 0)
        for history_turns, history_length in (first_exchange, (turns_done, position)):
            asked = turns[:history_turns] + turns[turns_done:reply]
            before = render(asked, ask_for_reply=True)[history_length:]
            through = render([*asked, turns[reply]])[history_length:]
            if through and through.startswith(before) and text.startswith(through, position):
                break
        else:
            return None
        bounds += [position + len(before), position + len(through)]
        turns_done, position = reply + 1, bounds[-1]
    return bounds


def _ends_within(bounds: list[int], tokens: BatchEncoding) -> list[bool]:
    """For each token, whether it ends in one of the spans. The bounds are their starts and ends, in order."""
    return [bisect_left(bounds, end) % 2 == 1 for _, end in tokens.offset_mapping]


def _ending_in_eos(input_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return input_ids if input_ids[-1:] == [tokenizer.eos_token_id] else [*input_ids, tokenizer.eos_token_id]
