"""Reads a table, finding its delimiter and header from the field names that training needs."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from .fields import choose_fields, no_usable_fields, normalise, possible_choices
from .records import DataError, Rows, count_with_lines

DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 30
Header = tuple[int, str, list[str]]
QUOTING = 'Put a field with a delimiter, quote or line break in double quotes, and write its quotes as "".'


def read_csv_rows(text: str, columns: Sequence[str] | None, notes: list[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # io.StringIO would copy the text, at four bytes a character.
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))
    start, delimiter, names = _read_header(islice(lines, LINES_SEARCHED_FOR_HEADER), columns, notes)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, repeated = start + 1, []
    try:
        for cells in reader:
            filled = _trim(cells)
            if list(map(normalise, filled)) == list(map(normalise, names)):
                repeated.append(line)
            elif filled and not len(filled) <= len(names) <= len(cells):
                cause = f"the row that starts {cells[0][:20]!r} has {len(cells)} field(s)"
                raise DataError(f"{cause}, under a header of {len(names)}. {QUOTING}", line)
            elif filled:
                yield line, dict(zip(names, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"a quoted field is malformed: {error}. {QUOTING}", line) from error
    if repeated:
        notes.append(f"skipped {count_with_lines('repeated header', repeated)}")


def _read_header(lines: Iterable[str], columns: Sequence[str] | None, notes: list[str]) -> Header:
    """Reads up to the first line with usable names, and returns its number, its delimiter and the names."""
    above: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            if not possible_choices(names := _trim(cells_of(line, delimiter)), columns):
                continue
            choose_fields(names, columns, number)
            # A full row directly above may be data or the true header, and "text" merely one of its values.
            if len(_trim(cells_of(above.get(number - 1, ""), delimiter))) >= len(names) > 1:
                cause = "this row is as wide as the header below it, so it may be data."
                raise DataError(f"{cause} Remove it, or name the right fields with --columns.", number - 1)
            if above:
                notes.append(f"skipped {count_with_lines('title row', list(above))} above the header")
            # A table of one column has no delimiter, so its commas are text.
            return number, delimiter if len(cells_of(line, delimiter)) > 1 else "\x1f", names
        if not re.fullmatch(r"sep=.\n|[\s,;|]*", line):
            above[number] = line
    number, line = next(iter(above.items()), (1, ""))
    names = max((cells_of(line, delimiter) for delimiter in DELIMITERS), key=len)
    raise no_usable_fields(names, columns, number)


def cells_of(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _trim(cells: list[str]) -> list[str]:
    """Drops the empty cells with which a spreadsheet pads a row."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]
