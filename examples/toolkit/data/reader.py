"""Reads any supported source into records, and accounts for everything that it leaves out."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .csv_rows import find_header, read_csv_rows
from .decoding import decode, line_at
from .fields import choose_fields, make_record
from .files import COMPRESSIONS, read_bytes
from .json_rows import read_json_rows
from .records import TOO_DEEP, DataError, Record, Rows, Text, count_with_lines

FORMATS = {
    "text": (".txt", ".text", ".md", ".rst", ""),
    "jsonl": (".jsonl", ".json", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
}


def read_records(
    source: str,
    notes: list[str],
    *,
    columns: Sequence[str] | None = None,
    data_format: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> Iterator[Record]:
    """Yields the records one by one, and adds notes for the user on what was assumed or skipped."""
    path, is_file = Path(source), _is_file(source)
    if is_file and (split or subset):
        raise DataError("a file has no splits or subsets. Drop --split and --subset, or name a data set.")
    if data_format and not is_file:
        raise DataError("a data set has its own format. Drop --data-format, or name a file.")

    if not is_file or (data_format or _format_by_name(path)) == "parquet":
        if encoding:
            raise DataError("--encoding is for text, JSONL and CSV files. Drop it.")
        from .dataset_rows import read_dataset_rows  # `datasets` takes seconds to import.

        yield from _records_of(read_dataset_rows(source, split, subset, columns, notes), columns, notes)
        return

    text = decode(read_bytes(path), encoding, notes)
    if not text or text.isspace():
        raise DataError("the file is empty.")
    data_format = data_format or _format_of(path, text)
    if data_format == "text":
        if columns:
            raise DataError("plain text has no columns. Drop --columns, or pass --data-format csv or jsonl.")
        text = text.strip("\n")
        yield Text(text)
    else:
        rows = read_json_rows(text) if data_format == "jsonl" else read_csv_rows(text, columns, notes)
        yield from _records_of(rows, columns, notes)


def _is_file(source: str) -> bool:
    """False for a folder or a hub name. What looks like a mistyped path is never sent to the Hub."""
    try:
        os.stat(source)
    except OSError as error:
        path = Path(source)
        has_ending = path.suffix.lower() in COMPRESSIONS or (path.suffix and _format_by_name(path))
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not has_ending and not path.parent.exists():
            return False
        hint = (
            "" if has_ending else " A hub name is owner/name, where no folder here is named like the owner."
        )
        raise DataError(f"cannot open it: {error.strerror}.{hint}") from error
    return not os.path.isdir(source)


def _format_by_name(path: Path) -> str | None:
    ending = Path(path.stem).suffix if path.suffix.lower() in COMPRESSIONS else path.suffix
    return next((name for name, endings in FORMATS.items() if ending.lower() in endings), None)


def _format_of(path: Path, text: str) -> str:
    data_format = _format_by_name(path)
    if data_format is None:
        raise DataError(f"cannot tell the format from {path.name!r}. Pass --data-format {'|'.join(FORMATS)}.")
    # Notepad appends ".txt" to any name, and Excel gives it to tab-delimited tables.
    start = re.match(r"\s*", text).end()
    if data_format == "text" and (lookalike := _structured_lookalike(text[start : start + 1000])):
        raise DataError(
            f"this looks like {lookalike.upper()}, but the file is named like plain text. "
            f"Pass --data-format {lookalike} or --data-format text.",
            line_at(text, start),
        )
    return data_format


def _structured_lookalike(opening: str) -> str | None:
    if re.match(r'\[?\s*\{\s*"', opening):
        return "jsonl"
    header = find_header([opening.partition("\n")[0]], None)
    return "csv" if header and len(header.names) > 1 else None


def _records_of(rows: Rows, columns: Sequence[str] | None, notes: list[str]) -> Iterator[Record]:
    found_any, empty_lines = False, []
    unused_names: set[str] = set()
    fields_by_names: dict[tuple[str, ...], list[str]] = {}
    for line, row in rows:
        names = tuple(row)
        if names not in fields_by_names:
            fields_by_names[names] = choose_fields(names, columns, line)
            unused_names.update(set(names) - set(fields_by_names[names]))
        try:
            record = make_record(row, fields_by_names[names], line)
        except RecursionError as error:
            raise DataError(TOO_DEEP, line) from error
        if record.is_empty():
            empty_lines.append(line)
        else:
            found_any = True
            yield record

    empty = empty_lines and f"{count_with_lines('record', empty_lines)} with an empty text, prompt or reply"
    if not found_any:
        raise DataError(f"it has only {empty}." if empty else "it has no records.")
    if unused_names:
        notes.append(f"fields not used: {', '.join(map(repr, sorted(unused_names)))}")
    if empty:
        notes.append(f"skipped {empty}")
