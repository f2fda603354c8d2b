"""Reads JSON objects, one a line, spread over lines or gathered in an array, keeping their line numbers."""

import json
import re
from typing import Any

from .records import DataError, Rows

SEPARATOR = re.compile(r"\s*,?\s*")


class _Spelt(float):
    """A number that keeps its spelling when it is learnt as text, as in "answer": 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return dict(pairs)


def read_json_rows(text: str) -> Rows:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_Spelt)
    opening = re.match(r"\s*(\[?)\s*", text)
    position, line, in_array = opening.end(), 1 + opening[0].count("\n"), bool(opening[1])
    while position < len(text) and not (in_array and text[position] == "]"):
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            found = text[position : position + 40].partition("\n")[0]
            raise DataError(f"invalid JSON in the record that starts {found!r}: {error}", line) from error
        if not isinstance(value, dict | str):
            raise DataError(f'expected an object such as {{"text": "..."}}, but found {value!r:.40}.', line)
        yield line, {"text": value} if isinstance(value, str) else value
        end = SEPARATOR.match(text, end).end()
        position, line = end, line + text.count("\n", position, end)
    if in_array and text[position:].strip() != "]":
        raise DataError("the array has no closing ']', or more follows it. Is the file cut short?", line)
