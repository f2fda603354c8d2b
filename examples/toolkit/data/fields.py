"""Decides which fields of a row hold the training text, and makes a record of them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .records import Chat, DataError, Pair, Record, Text

TEXT_NAMES = ("text", "content", "document")
CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "instruction", "question", "query")
CONTEXT_NAMES = ("input", "context")
COMPLETION_NAMES = ("completion", "output", "answer", "response")
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES = ("system", "developer", "user", "assistant", "tool")


def normalise(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def possible_choices(names: Iterable[str], columns: Sequence[str] | None) -> list[list[str]]:
    """Every way to train on these fields: one name (text or chat), or prompt parts and then a completion."""
    names = list(names)

    def among(wanted: Sequence[str]) -> list[str]:
        return [name for name in names if normalise(name) in wanted]

    if columns:
        matches = [among([normalise(column)]) for column in columns]
        return [[match[0] for match in matches]] if all(matches) else []

    contexts = among(CONTEXT_NAMES)
    prompts = [[prompt, *contexts] for prompt in among(PROMPT_NAMES)] or [[name] for name in contexts]
    pairs = [[*prompt, completion] for prompt in prompts for completion in among(COMPLETION_NAMES)]
    return pairs + [[name] for name in among(CHAT_NAMES + TEXT_NAMES)]


def choose_fields(names: Sequence[str], columns: Sequence[str] | None, line: int | None) -> list[str]:
    choices = possible_choices(names, columns)
    if not choices:
        raise no_usable_fields(names, columns, line)
    for name in choices[0]:
        if sum(normalise(other) == normalise(name) for other in names) > 1:
            raise DataError(f"two fields are named {name!r}. Rename or remove one.", line)
    if len(choices) > 1:
        options = " or ".join("--columns " + " ".join(map(str.strip, choice)) for choice in choices)
        raise DataError(f"more than one field could be the training text. Choose with {options}.", line)
    return choices[0]


def no_usable_fields(names: Sequence[str], columns: Sequence[str] | None, line: int | None) -> DataError:
    found = ", ".join(repr(name[:40]) for name in names[:12]) or "no fields"
    if columns:
        return DataError(f"--columns asks for {', '.join(map(repr, columns))}, but found {found}.", line)
    return DataError(
        f"expected fields named 'text', 'prompt' and 'completion', or 'messages', but found {found}. "
        "Add those names, or pass yours with --columns.",
        line,
    )


def make_record(row: Mapping[str, Any], fields: Sequence[str], line: int) -> Record:
    *prompt_fields, last = fields
    if prompt_fields:
        parts = [_as_text(row[name], name, line) for name in prompt_fields]
        prompt = "\n\n".join(part for part in parts if part.strip())
        return Pair(prompt, _as_text(row[last], last, line), line)
    is_chat_field = normalise(last) in CHAT_NAMES
    if is_chat_field or (isinstance(row[last], list) and normalise(last) not in TEXT_NAMES):
        return Chat(_as_messages(row[last], last, line), line)
    return Text(_as_text(row[last], last, line), line)


def _as_text(value: Any, name: str, line: int) -> str:
    if value is None:
        return ""
    if type(value) in (int, float):  # NaN is how pandas marks a missing value.
        return "" if value != value else str(value)
    if not isinstance(value, str):
        raise DataError(f"{name!r} should be text, but is {_preview(value)}.", line)
    if broken := re.search("[\ud800-\udfff]", value):
        cause = f"{name!r} holds half of a character ({broken.group()!a}), as when an emoji is cut."
        raise DataError(f"{cause} Remove it.", line)
    return value


def _as_messages(value: Any, name: str, line: int) -> list[dict[str, str]]:
    expected = f'{name!r} should be a JSON list of {{"role": ..., "content": ...}}'
    if isinstance(value, str):  # A CSV cell holds the list as JSON.
        try:
            value = json.loads(value) if value.strip() else None
        except json.JSONDecodeError as error:
            raise DataError(f"{expected}, but is {_preview(value)} ({error.msg}).", line) from error
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise DataError(f"{expected}, but is {_preview(value)}.", line)
    return [_as_message(message, f"message {number}", line) for number, message in enumerate(value, 1)]


def _as_message(message: dict[str, Any], name: str, line: int) -> dict[str, str]:
    message = {normalise(key): value for key, value in message.items()}
    if message.get("tool calls") or message.get("function call"):
        raise DataError(f"{name} is a tool call. Write it into 'content' as the model should say it.", line)
    # In Parquet every message has every key that any of them has, with null for a value.
    role_key, content_key = ("from", "value") if message.get("from") else ("role", "content")
    for key in (role_key, content_key):
        if key not in message:
            raise DataError(f"{name} has no {key!r}.", line)

    role = normalise(str(message[role_key]))
    role = ROLE_ALIASES.get(role, role)
    if role not in ROLES:
        raise DataError(f"{name} has the role {message[role_key]!r}. Use one of {', '.join(ROLES)}.", line)

    content = message[content_key]
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    return {"role": role, "content": _as_text(content, name, line)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _preview(value: Any) -> str:
    shown = json.dumps(value, ensure_ascii=False, default=repr)
    return shown if len(shown) <= 60 else shown[:57] + "..."
