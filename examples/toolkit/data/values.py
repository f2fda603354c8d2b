"""Makes a record of a row's values. A chat gets the form that chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .fields import CHAT_NAMES, TEXT_NAMES, normalise
from .records import Chat, DataError, Message, Pair, Record, RowNumber, Text

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"human": "user"}
ROLES |= dict.fromkeys(("gpt", "bot", "model"), "assistant")
# Data sets and chat templates call a reply's reasoning by any of these names.
REASONING = ("reasoning_content", "thinking", "reasoning")
KEYS = {"from": "role", "value": "content"} | dict.fromkeys(REASONING, REASONING[0])
CALLS = ("tool_calls", "function_call")
TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def make_record(row: Mapping[str, Any], fields: Sequence[str], line: int) -> Record | None:
    """None if the text, a prompt or a reply is empty."""
    first = normalise(fields[0])
    if first in CHAT_NAMES or (first not in TEXT_NAMES and _holds_turns(row[fields[0]])):
        return _chat(row, fields, line)
    *prompts, last = (_text(row[name], repr(name), line) for name in fields)
    prompt = "\n\n".join(part for part in prompts if part.strip())
    if not last.strip() or (prompts and not prompt):
        return None
    return Pair(prompt, last, line) if prompts else Text(last, line)


def _holds_turns(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, dict) for item in value)
    return isinstance(value, str) and bool(TURNS_AS_TEXT.match(value))


def _text(value: Any, name: str, line: int) -> str:
    if value is None or value != value:  # NaN is how pandas marks a missing value.
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise DataError(f"{name} should be text, but is {value!r:.60}.", line)
    if broken := re.search("[\ud800-\udfff]", str(value)):
        raise DataError(f"{name} holds half of a character, {broken[0]!a}. Remove it.", line)
    return str(value)


def _objects(value: Any, name: str, line: int) -> list[dict[str, Any]]:
    """A list of JSON objects, which a CSV cell holds as text."""
    value = _parsed(value.strip() or "[]", name, line) if isinstance(value, str) else value or []
    if not (isinstance(value, list) and _holds_turns(value)):
        raise DataError(f"{name} should be a list of JSON objects, but is {value!r:.60}.", line)
    return _without_nulls(value) if isinstance(line, RowNumber) else value


def _parsed(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} should be JSON, but is {text!r:.60}: {error}", line) from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any of them has, with null for a value."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _chat(row: Mapping[str, Any], fields: Sequence[str], line: int) -> Chat | None:
    messages = []
    for name in fields:
        for number, turn in enumerate(_objects(row[name], repr(name), line), 1):
            message = _message(turn, f"message {number} of {name!r}", line)
            messages.append(message if name == fields[-1] else message | {"weight": 0})
    dialogue = [turn for turn in messages if turn["role"] in ("user", "assistant")]
    has_gap = not all(turn["content"].strip() or "tool_calls" in turn for turn in dialogue)
    if has_gap or not any(map(is_learnt, dialogue)):
        return None
    return Chat(messages, _objects(row.get("tools"), "'tools'", line) or None, line)


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _message(turn: dict[str, Any], name: str, line: int) -> Message:
    named = ((normalise(key), value) for key, value in turn.items() if value not in (None, "", []))
    message = {KEYS.get(key, key): value for key, value in named}
    if not (role := ROLES.get(normalise(str(message.get("role"))))):
        raise DataError(f"{name} has the role {message.get('role')!r}. Use one of {', '.join(ROLES)}.", line)
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"{name} has the weight {message['weight']!r}. Use 0 or 1.", line)
    if not (isinstance(line, RowNumber) or {*map(normalise, turn)} & {"content", "value", *CALLS}):
        raise DataError(f"{name} has no 'content'.", line)
    content = message.get("content")
    texts: dict[str, list[Any]] = {"text": [], "thinking": [message.pop(REASONING[0], None)]}
    for part in _objects(content, name, line) if isinstance(content, list) else [{"text": content}]:
        if (kind := part.get("type", "text" if "text" in part else "unknown")) not in texts:
            raise DataError(f"{name} has a part of the type {kind!r}. Only text can be learnt here.", line)
        texts[kind].append(part.get(kind, part.get("text")))
    content, reasoning = ("".join(_text(text, name, line) for text in parts) for parts in texts.values())
    calls = _objects(message.pop("tool_calls", None), f"'tool_calls' in {name}", line)
    calls += [{"function": message.pop("function_call")}] if "function_call" in message else []
    extras = {REASONING[0]: reasoning, "tool_calls": [_call(call, name, line) for call in calls]}
    return message | {"role": role, "content": content} | {key: x for key, x in extras.items() if x}


def _call(call: dict[str, Any], name: str, line: int) -> dict[str, Any]:
    """A tool call as Transformers' templates take it. OpenAI's files hold the arguments as text."""
    function = call.get("function", call)
    if not (isinstance(function, dict) and function.get("name")):
        raise DataError(f"a tool call in {name} has no function's name.", line)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments, f"a call's arguments in {name}", line)
    return {"type": "function", "id": call.get("id", ""), "function": function | {"arguments": arguments}}
