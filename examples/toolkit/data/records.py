"""The three kinds of training record, each with the line or row at which it starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

TOO_DEEP = "the JSON is nested too deeply to read. Look for brackets that are never closed, or flatten it."


class RowNumber(int):
    """Stands for the line in a data set, which has none. The first row is 1."""


def _unit(line: int) -> str:
    return "row" if isinstance(line, RowNumber) else "line"


class DataError(Exception):
    """The data cannot be read without guessing. The message gives the cause and the fix."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"{_unit(line)} {line}: {cause}")


@dataclass
class Text:
    text: str
    line: int = field(default=1, compare=False)

    def is_empty(self) -> bool:
        return not self.text or self.text.isspace()


@dataclass
class Pair:
    prompt: str
    completion: str
    line: int = field(default=1, compare=False)

    def is_empty(self) -> bool:
        return not (self.prompt.strip() and self.completion.strip())


@dataclass
class Chat:
    messages: list[dict[str, str]]
    line: int = field(default=1, compare=False)

    def is_empty(self) -> bool:
        dialogue = [turn for turn in self.messages if turn["role"] in ("user", "assistant")]
        has_reply = any(turn["role"] == "assistant" for turn in dialogue)
        return not (has_reply and all(turn["content"].strip() for turn in dialogue))


Record = Text | Pair | Chat
Rows = Iterator[tuple[int, dict[str, Any]]]


def count_with_lines(noun: str, lines: Sequence[int]) -> str:
    """For example "2 records (lines 4, 9)"."""
    plural = "" if len(lines) == 1 else "s"
    listed = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
    return f"{len(lines):,} {noun}{plural} ({_unit(lines[0])}{plural} {listed})"
