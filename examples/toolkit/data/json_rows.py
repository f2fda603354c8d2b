"""Reads JSON objects, one a line, spread over lines or gathered in an array, keeping their line numbers."""

import json
import re
from typing import Any

from .records import TOO_DEEP, DataError, Rows

WHITESPACE = re.compile(r"\s*")


def read_json_rows(text: str) -> Rows:
    position = _skip_space(text, 0)
    in_array = text.startswith("[", position)
    if in_array:
        position = _skip_space(text, position + 1)

    line, counted_up_to = 1, 0
    while position < len(text):
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        if in_array and text[position] == "]":
            in_array, position = False, _skip_space(text, position + 1)
            if position < len(text):
                cause = "more follows the array that ends here. Write one array, or one object a line."
                raise DataError(cause, line)
            return
        row, position = _read_object(text, position, line)
        yield line, row
        position = _skip_space(text, position)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
    if in_array:
        raise DataError("the array has no closing ']'. The file may have been cut short.", line)


def _skip_space(text: str, position: int) -> int:
    return WHITESPACE.match(text, position).end()


def _read_object(text: str, position: int, line: int) -> tuple[dict[str, Any], int]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise DataError(f"the key {max(keys, key=keys.count)!r} appears twice. Remove one.", line)
        return dict(pairs)

    # Numbers keep their spelling ("answer": 1.50), and NaN is how pandas marks a missing value.
    decoder = json.JSONDecoder(
        object_pairs_hook=without_repeats,
        parse_int=str,
        parse_float=str,
        parse_constant=lambda name: None if name == "NaN" else name,
    )
    try:
        value, end = decoder.raw_decode(text, position)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
        cause = f"invalid JSON: {error.msg.removesuffix(' at')} at {place}. {_likely_fix(text, error)}"
        raise DataError(cause, line) from error
    except RecursionError as error:
        raise DataError(TOO_DEEP, line) from error
    if text[position] == '"':
        return {"text": value}, end
    if not isinstance(value, dict):
        found = text[position : min(end, position + 40)]
        raise DataError(f'expected an object such as {{"text": "..."}}, but found {found!r}.', line)
    return value, end


def _likely_fix(text: str, error: json.JSONDecodeError) -> str:
    culprit = text[error.pos : error.pos + 1]
    if not culprit:
        return "The file ends in the middle of a record."
    if culprit in "'‘’“”":
        return 'JSON needs straight double quotes (").'
    if culprit in "#/":
        return "JSON has no comments."
    if culprit == "`":
        return "Remove the Markdown fence around the data."
    if culprit in "\n\t":
        return "Close the string, or write a line break as \\n and a tab as \\t."
    if "escape" in error.msg:
        return "Write a backslash as \\\\."
    return "Look for a missing bracket, a stray comma or an unescaped quote."
