"""Reads a file's bytes, unpacking them if they are compressed."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from pathlib import Path
from typing import BinaryIO

from .records import DataError


def _open_zstd(file: BinaryIO) -> BinaryIO:
    import pyarrow  # It comes with `datasets`, and is slow to import.

    return pyarrow.input_stream(file, compression="zstd")


# Each ending has the pattern with which such a file starts, and what opens it.
COMPRESSIONS = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".bz2": (rb"BZh\d1AY", bz2.open),
    ".xz": (rb"\xfd7zXZ", lzma.open),
    ".zst": (rb"\x28\xb5\x2f\xfd", _open_zstd),
}
NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Office document. Unpack it, or export it as text, JSONL or CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Export it as text, JSONL or CSV",
    b"%PDF-": "a PDF. Export it as text",
    b"{\\rtf": "rich text. Export it as plain text",
    b"PAR1": "Parquet. Pass --data-format parquet, and unpack it first if it is compressed",
}


def read_bytes(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot open it: {error.strerror}.") from error
    for start, unpack in COMPRESSIONS.values():
        if re.match(start, raw):
            try:
                raw = unpack(io.BytesIO(raw)).read()
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise DataError(f"the compressed file is damaged or cut short: {error}") from error
    for start, kind in NOT_TEXT.items():
        if raw.startswith(start):
            raise DataError(f"the file is {kind}.")
    return raw
