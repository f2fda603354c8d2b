"""Finds the replies in the text that a chat template makes.

Each reply is rendered as the last turn, after the prompt from which the model would generate it. So it keeps
its reasoning and its stop token, also where the template rewrites it once another turn follows.
"""

import re
from os.path import commonprefix

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .data.records import Message
from .data.values import REASONING

MARK, WORD = "kernelgraftmark", re.compile(r"[^\W_]+")
ASK, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": MARK}
# These only choose what is learnt, or pair a call with its result, so a template need not show them.
BOOKKEEPING = ("role", "content", "weight", "tool_call_id")


def _in_parts(turn: Message) -> Message:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.in_parts, eos = tokenizer, False, tokenizer.eos_token
        if MARK not in self._attempt([ASK, REPLY]):  # Some multimodal templates read only content in parts.
            self.in_parts = MARK in self._attempt(list(map(_in_parts, [ASK, REPLY])))
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.up_to_special = re.compile(f".*?(?:{'|'.join(map(re.escape, special))})|", re.DOTALL)
        # What follows a chat's last reply, and how much of that the model must generate.
        self.closing = self._after_reply()
        self.stop = self.up_to_special.match(self.closing)[0]
        if eos in self.closing and eos in self._after_reply(ASK):
            self.stop = self.closing.partition(eos)[0] + eos

    def render(self, messages: list[Message], tools: list | None = None, *, ask: bool = False) -> str:
        turns = [_in_parts(turn) if self.in_parts else turn for turn in messages]
        turns = [t | dict.fromkeys(REASONING, t[REASONING[0]]) if REASONING[0] in t else t for t in turns]
        return self.tokenizer.apply_chat_template(turns, tools, tokenize=False, add_generation_prompt=ask)

    def _attempt(self, messages: list[Message], tools: list | None = None) -> str:
        """The text of a chat that we made up to question the template, or none if it refuses that."""
        try:
            return self.render(messages, tools)
        except (TemplateError, TypeError):
            return ""

    def _after_reply(self, *following: Message) -> str:
        """What the template writes after a reply, up to the content of a following turn."""
        after = self._attempt([ASK, REPLY, *following]).partition(MARK)[2]
        return after.partition(ASK["content"])[0] if following else after

    def split(self, messages: list[Message], tools: list | None, learn_prompts: bool) -> tuple[str, str]:
        """The prompt of the last message, and the text to learn: that reply, up to its stop token."""
        history, whole = messages[:-1], self.render(messages, tools)
        if learn_prompts:
            return "", self._stopped(whole, messages[-1])
        asked, unasked = (self.render(history, tools, ask=ask) if history else "" for ask in (True, False))
        # The generation prompt may open a thought that this reply does not have.
        prompt = commonprefix([asked, whole])
        reply = whole[len(prompt) :]
        if not history or len(prompt) < len(commonprefix([asked, unasked])):
            # The reply has changed the turns before it, so a placeholder shows where it starts.
            before, mark, after = self.render([*history, REPLY], tools).partition(MARK)
            before = before.rstrip() if asked == asked.rstrip() else before
            if not (mark and after == self.closing and whole.startswith(before)):
                raise TemplateError("the replies cannot be found. Pass --train-on-prompts to learn all text.")
            prompt, reply = asked or before, whole[len(before) :]
        return prompt, self._stopped(reply, messages[-1])

    def _stopped(self, text: str, reply: Message) -> str:
        """`text`, whose last turn is `reply`, up to the token at which generation stops."""
        if self.stop:
            return text.removesuffix(self.closing[len(self.stop) :])
        # A template such as GLM's closes no turn: the model stops at the token that opens the next one.
        following = self._after_reply(ASK | {"role": "tool" if "tool_calls" in reply else "user"})
        stop = self.up_to_special.match(following)[0]
        eos = self.tokenizer.eos_token
        return text.removesuffix(self.closing) + stop if stop else text.removesuffix(eos) + eos

    def ignored(self, messages: list[Message], tools: list | None, start: int, text: str) -> set[str]:
        """The tools, and the fields of the messages from `start` on, that do not reach their `text`."""
        whole = self.render(messages, tools)
        found = {"tools"} if tools and self._attempt(messages) == whole else set()
        for index, turn in enumerate(messages[start:], start):
            # Word by word, since a template may trim, escape or rearrange the content.
            if turn["content"] not in text and not all(w in text for w in WORD.findall(turn["content"])):
                found.add("content")
            for key in turn.keys() - BOOKKEEPING:
                without = {name: value for name, value in turn.items() if name != key}
                if self._attempt([*messages[:index], without, *messages[index + 1 :]], tools) == whole:
                    found.add(key)
        return found
