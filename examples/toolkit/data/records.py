"""The three kinds of training record, and where in the data each one stands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Rows = Iterator[tuple[int, dict[str, Any]]]


class RowNumber(int):
    """Stands for the line in a data set, which has none. The first row is 1."""


class DataError(Exception):
    """The data cannot be read without guessing. The message gives the cause and the fix."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"{_unit(line)} {line}: {cause}")


@dataclass
class Text:
    text: str
    line: int = field(default=1, compare=False)


@dataclass
class Pair:
    prompt: str
    completion: str
    line: int = field(default=1, compare=False)


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    line: int = field(default=1, compare=False)


Record = Text | Pair | Chat


def _unit(line: int) -> str:
    return "row" if isinstance(line, RowNumber) else "line"


def count_with_lines(noun: str, lines: Sequence[int]) -> str:
    """For example "2 records (lines 4, 9)"."""
    plural = "" if len(lines) == 1 else "s"
    listed = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
    return f"{len(lines):,} {noun}{plural} ({_unit(lines[0])}{plural} {listed})"
