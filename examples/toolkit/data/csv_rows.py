"""Reads a table, finding its delimiter and header from the field names that training needs."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from .fields import choose_fields, no_usable_fields, normalise, possible_choices
from .records import DataError, Rows, count_with_lines

DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so its commas are text. This character stands in for none.
NO_DELIMITER = "\x1f"
LINES_SEARCHED_FOR_HEADER = 30


@dataclass
class Header:
    line: int
    delimiter: str
    names: list[str]


def read_csv_rows(text: str, columns: Sequence[str] | None, notes: list[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first_lines = list(islice(_lines(text), LINES_SEARCHED_FOR_HEADER))
    header = find_header(first_lines, columns)
    if header is None:
        line, first = next((number, line) for number, line in enumerate(_lines(text), 1) if line.strip())
        raise no_usable_fields(max((_split(first, mark) for mark in DELIMITERS), key=len), columns, line)
    choose_fields(header.names, columns, header.line)
    _skip_titles(first_lines[: header.line - 1], header, notes)

    repeated_headers = []
    for line, cells in _rows_below(text, header):
        if not any(cell.strip() for cell in cells):
            continue
        if list(map(normalise, _trim(cells))) == list(map(normalise, header.names)):
            repeated_headers.append(line)
            continue
        _check_width(cells, header, line)
        yield line, dict(zip(header.names, cells, strict=False))
    if repeated_headers:
        notes.append(f"skipped {count_with_lines('repeated header', repeated_headers)}")


def find_header(lines: Sequence[str], columns: Sequence[str] | None) -> Header | None:
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            names = _split(line, delimiter)
            if possible_choices(names, columns):
                return Header(number, delimiter if len(names) > 1 else NO_DELIMITER, _trim(names))
    return None


def _lines(text: str) -> Iterator[str]:
    # io.StringIO would copy the text, at four bytes a character.
    return (line.group() for line in re.finditer(r".*\n|.+", text))


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _trim(cells: list[str]) -> list[str]:
    """Spreadsheets pad a row with empty cells up to the widest row that was ever touched."""
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return cells[: filled[-1] + 1] if filled else []


def _skip_titles(lines_above: Sequence[str], header: Header, notes: list[str]) -> None:
    widths = [len(_trim(_split(line, header.delimiter))) for line in lines_above]
    # A full row directly above may be data or the true header, and "text" merely one of the values.
    if widths and widths[-1] >= len(header.names) > 1:
        raise DataError(
            f"this row is as wide as the header below it ({', '.join(header.names)}), so it may be data. "
            "Remove it, or name the right fields with --columns.",
            header.line - 1,
        )
    titles = [
        number
        for number, line in enumerate(lines_above, 1)
        if widths[number - 1] and not re.fullmatch(r"sep=.\n", line)
    ]
    if titles:
        notes.append(f"skipped {count_with_lines('title row', titles)} above the header")


def _rows_below(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    lines = islice(_lines(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = "is never closed" if "end of data" in str(error) else "has text after its closing quote"
        fix = 'Put the whole field in double quotes, and write each quote inside it as "".'
        raise DataError(f"a quoted field {problem}. {fix}", line) from error


def _check_width(cells: list[str], header: Header, line: int) -> None:
    if cells == ["```"]:
        raise DataError("remove the Markdown fence around the data.", line)
    expected = f"the header on line {header.line} has {len(header.names)}"
    if len(cells) < len(header.names):
        fix = "Add what is missing, or put a field that spans lines in double quotes."
        raise DataError(f"this row has {len(cells)} field(s), but {expected}. {fix}", line)
    if len(_trim(cells)) > len(header.names):
        fix = f"Put a field that contains {header.delimiter!r} in double quotes."
        raise DataError(f"this row has {len(_trim(cells))} fields, but {expected}. {fix}", line)
