"""Reads any supported source into records, and accounts for everything that it leaves out."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .csv_rows import DELIMITERS, cells_of, read_csv_rows
from .fields import choose_fields, possible_choices
from .files import COMPRESSIONS, read_text
from .json_rows import read_json_rows
from .records import Chat, DataError, Record, Rows, count_with_lines
from .values import make_record

FORMATS = {
    "text": (".txt", ".text", ".md", ".rst", ""),
    "jsonl": (".jsonl", ".json", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
}


def read_records(
    source: str, notes: list[str], *, columns: Sequence[str] | None = None, data_format: str | None = None,
    encoding: str | None = None, split: str | None = None, subset: str | None = None,
) -> Iterator[Record]:  # fmt: skip
    """Yields the records one by one, and adds notes for the user on what was assumed or skipped."""
    path, is_file = Path(source), os.path.exists(source) and not os.path.isdir(source)
    ending = (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    by_name = next((name for name, endings in FORMATS.items() if ending in endings), None)
    # What looks like a mistyped path is never sent to the Hub.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not (path.suffix and by_name)
    if not os.path.exists(source) and (path.parent.exists() or not is_hub_name):
        raise DataError("no such file or folder. A hub name is owner/name, whose owner is no folder here.")
    if is_file and (split or subset):
        raise DataError("a file has no splits or subsets. Drop --split and --subset, or name a data set.")
    if data_format and not is_file:
        raise DataError("a data set has its own format. Drop --data-format, or name a file.")

    if not is_file or (data_format or by_name) == "parquet":
        if encoding:
            raise DataError("--encoding is for text, JSONL and CSV files. Drop it.")
        from .dataset_rows import read_dataset_rows  # `datasets` takes seconds to import.

        return _records_of(read_dataset_rows(source, split, subset, columns, notes), columns, notes)
    if not (text := read_text(path, encoding, notes)).strip():
        raise DataError("the file is empty.")
    # Notepad appends ".txt" to any name, and Excel gives it to tab-delimited tables.
    if not data_format and (not by_name or (by_name == "text" and _looks_structured(text[:1000].lstrip()))):
        raise DataError(f"its name does not tell its format. Pass --data-format {'|'.join(FORMATS)}.")
    if (data_format or by_name) == "jsonl":
        return _records_of(read_json_rows(text), columns, notes)
    if (data_format or by_name) == "csv":
        return _records_of(read_csv_rows(text, columns, notes), columns, notes)
    if columns:
        raise DataError("plain text has no columns. Drop --columns, or pass --data-format csv or jsonl.")
    return _records_of(iter([(1, {"text": text.strip("\n")})]), None, notes)


def _looks_structured(opening: str) -> bool:
    headers = (cells_of(opening.partition("\n")[0], delimiter) for delimiter in DELIMITERS)
    is_table = any(len(names) > 1 and possible_choices(names, None) for names in headers)
    return is_table or bool(re.match(r'\[?\s*\{\s*"', opening))


def _records_of(rows: Rows, columns: Sequence[str] | None, notes: list[str]) -> Iterator[Record]:
    found_any, empty, unused, chosen = False, [], set(), {}
    for line, row in rows:
        if (names := tuple(row)) not in chosen:
            chosen[names] = choose_fields(names, columns, line)
        if record := make_record(row, chosen[names], line):
            unused |= row.keys() - chosen[names] - ({"tools"} if isinstance(record, Chat) else set())
            found_any = True
            yield record
        else:
            empty.append(line)
    skipped = empty and f"{count_with_lines('record', empty)} with an empty text, prompt or reply"
    if not found_any:
        raise DataError(f"it has only {skipped}." if skipped else "it has no records.")
    notes += [f"fields not used: {', '.join(map(repr, sorted(unused)))}"] if unused else []
    notes += [f"skipped {skipped}"] if skipped else []
