"""Reads a file of any supported format into records, and accounts for everything that it leaves out."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .csv_rows import find_header, read_csv_rows
from .decoding import decode, line_at
from .fields import choose_fields, make_record
from .json_rows import read_json_rows
from .records import DataError, Record, Text, count_with_lines

FORMATS = {
    "text": (".txt", ".text", ".md", ".rst", ""),
    "jsonl": (".jsonl", ".json", ".ndjson"),
    "csv": (".csv", ".tsv"),
}


def read_records(
    path: Path,
    *,
    columns: Sequence[str] | None = None,
    data_format: str | None = None,
    encoding: str | None = None,
) -> tuple[list[Record], list[str]]:
    """Returns the records, and notes for the user on what was assumed or skipped."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot open it: {error.strerror}.") from error
    notes: list[str] = []
    text = decode(raw, encoding, notes)
    if not text.strip():
        raise DataError("the file is empty.")

    data_format = data_format or _format_of(path, text)
    if data_format == "text":
        if columns:
            raise DataError("plain text has no columns. Drop --columns, or pass --data-format csv or jsonl.")
        return [Text(text.strip("\n"))], notes
    rows = read_json_rows(text) if data_format == "jsonl" else read_csv_rows(text, columns, notes)
    return _records_of(rows, columns, notes), notes


def _format_of(path: Path, text: str) -> str:
    data_format = next((name for name, endings in FORMATS.items() if path.suffix.lower() in endings), None)
    if data_format is None:
        raise DataError(
            f"cannot tell the format from {path.suffix!r}. Pass --data-format {'|'.join(FORMATS)}."
        )
    # Notepad appends ".txt" to any name, and Excel gives it to tab-delimited tables.
    if data_format == "text" and (lookalike := _structured_lookalike(text)):
        raise DataError(
            f"this looks like {lookalike.upper()}, but the file is named like plain text. "
            f"Pass --data-format {lookalike} or --data-format text.",
            line_at(text, len(text) - len(text.lstrip())),
        )
    return data_format


def _structured_lookalike(text: str) -> str | None:
    if re.match(r'\s*\[?\s*\{\s*"', text):
        return "jsonl"
    header = find_header([text.lstrip()[:1000].partition("\n")[0]], None)
    return "csv" if header and len(header.names) > 1 else None


def _records_of(
    rows: Iterable[tuple[int, dict[str, Any]]], columns: Sequence[str] | None, notes: list[str]
) -> list[Record]:
    records, empty_lines = [], []
    unused_names: set[str] = set()
    fields_by_names: dict[tuple[str, ...], list[str]] = {}
    for line, row in rows:
        names = tuple(row)
        if names not in fields_by_names:
            fields_by_names[names] = choose_fields(names, columns, line)
            unused_names.update(set(names) - set(fields_by_names[names]))
        record = make_record(row, fields_by_names[names], line)
        if record.is_empty():
            empty_lines.append(line)
        else:
            records.append(record)

    empty = f"{count_with_lines('record', empty_lines)} with an empty text, prompt or reply"
    if not records:
        raise DataError(f"the file has only {empty}." if empty_lines else "the file has no records.")
    if unused_names:
        notes.append(f"fields not used: {', '.join(map(repr, sorted(unused_names)))}")
    if empty_lines:
        notes.append(f"skipped {empty}")
    return records
