"""Turns records into token sequences of a limited length, with labels on what is learnt."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .chat_template import ASK, REPLY, ChatTemplate
from .data.records import Chat, DataError, Pair, Record, Text, count_with_lines
from .data.values import is_learnt

IGNORED = -100
# A tokenizer takes 200 bytes a character, so it gets a long text in pieces that end before a space.
PIECE = re.compile(r".{1,16384}(?:\Z|(?<=\S)(?= ))|.{1,16384}", re.DOTALL)


class Sequences:
    """A data set for Trainer, with `notes` for the user on what was cut or left out."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, limit: int, learn_prompts: bool = False) -> None:
        self.tokenizer, self.limit, self.learn_prompts = tokenizer, limit, learn_prompts
        self.rows: list[dict[str, np.ndarray]] = []
        self.records, self.notes, self._unpacked, self._lines = 0, [], [], {}
        marked = tokenizer("a", return_special_tokens_mask=True)
        self._begin = marked.input_ids[: marked.special_tokens_mask.index(0)]

    def add(self, records: Iterable[Record]) -> "Sequences":
        for record in records:
            self.records += 1
            try:
                {Text: self._add_text, Pair: self._add_pair, Chat: self._add_chat}[type(record)](record)
            except (TemplateError, TypeError) as error:
                raise DataError(f"the model's chat template fails here: {error}", record.line) from error
        self._append(self._unpacked, self._unpacked)
        for note, lines in self._lines.items():
            self.notes.append(note.replace("{}", count_with_lines("record", list(lines))))
        if not self.rows:
            raise DataError("; ".join(["nothing is left to learn", *self.notes]))
        return self

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return {name: tokens.tolist() for name, tokens in self.rows[index].items()}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _note(self, note: str, record: Record) -> None:
        self._lines.setdefault(note, {})[record.line] = None

    def _append(self, tokens: list[int], labels: list[int]) -> None:
        # The first token is never predicted. Arrays take a fifth of the memory of Python's lists.
        if any(label != IGNORED for label in labels[1:]):
            self.rows.append({"input_ids": np.array(tokens, np.int32), "labels": np.array(labels, np.int32)})

    def _add_text(self, record: Text) -> None:
        """Joins the documents and cuts them into equal sequences, so that none is truncated."""
        self._unpacked += self._begin
        for piece in PIECE.finditer(record.text):
            self._unpacked += self.tokenizer(piece[0], add_special_tokens=False, verbose=False).input_ids
            if piece.end() == len(record.text) and self._unpacked[-1:] != [self.tokenizer.eos_token_id]:
                self._unpacked.append(self.tokenizer.eos_token_id)
            while len(self._unpacked) >= self.limit:
                self._append(self._unpacked[: self.limit], self._unpacked[: self.limit])
                del self._unpacked[: self.limit]

    def _add_pair(self, pair: Pair) -> None:
        if self.tokenizer.chat_template:
            turns = [ASK | {"content": pair.prompt}, REPLY | {"content": pair.completion}]
            return self._add_chat(Chat(turns, line=pair.line))
        prompt = pair.prompt + "\n" * (not (pair.prompt[-1].isspace() or pair.completion[0].isspace()))
        text = prompt + pair.completion.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token
        self._add_dialogue(text, [0 if self.learn_prompts else len(prompt), len(text)], pair, self._begin)

    def _add_chat(self, chat: Chat) -> None:
        if not self.tokenizer.chat_template:
            fix = "Use an instruction-tuned model, or prompt and completion fields."
            raise DataError(f"this is a chat, but the tokenizer has no chat template. {fix}", chat.line)
        ends = [end for end, turn in enumerate(chat.messages, 1) if is_learnt(turn)]
        text, bounds, start = "", [], 0
        for end in ends[-1:] if self.learn_prompts else ends:
            turns = chat.messages[:end]
            prompt, reply = self._template.split(turns, chat.tools, self.learn_prompts)
            for name in sorted(self._template.ignored(turns, chat.tools, start, prompt + reply)):
                if name == "tool_calls":  # The model would learn an empty reply in their place.
                    raise TemplateError("it leaves out 'tool_calls'. Write them into 'content'.")
                self._note(f"the chat template leaves out {name!r}, or some of it, in {{}}", chat)
            if not prompt.startswith(text):
                self._note("split {} at replies that the chat template rewrites in later turns", chat)
                self._add_dialogue(text, bounds, chat, [])
                bounds = []
            text, start = prompt + reply, end
            bounds += [len(prompt), len(text)]
            if len(prompt.split()) > 2 * self.limit:  # The later replies are far beyond the limit.
                break
        self._add_dialogue(text, bounds, chat, [])

    def _add_dialogue(self, text: str, bounds: list[int], record: Record, begin: list[int]) -> None:
        """Learns the tokens that end in a reply. `bounds` are the replies' starts and ends in `text`."""
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        learnt = [False] * len(begin) + [bisect_left(bounds, end) % 2 for _, end in tokens.offset_mapping]
        ids = (begin + tokens.input_ids)[: self.limit]
        if not any(learnt[1 : self.limit]):
            self._note(f"skipped a reply in {{}}, whose prompt fills --sequence-length {self.limit}", record)
        elif len(learnt) > self.limit:
            self._note(f"truncated {{}} to --sequence-length {self.limit}", record)
        self._append(ids, [token if wanted else IGNORED for token, wanted in zip(ids, learnt, strict=False)])
