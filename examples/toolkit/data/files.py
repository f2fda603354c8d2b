"""Reads a file as text with Unix line ends, unpacking it if it is compressed."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from pathlib import Path

from .records import DataError

ENCODING_FIX = "Save the file as UTF-8 text, or name its encoding with --encoding."


def _unpack_zstd(raw: bytes) -> bytes:
    import pyarrow  # It comes with `datasets`, and is slow to import.

    return pyarrow.input_stream(pyarrow.py_buffer(raw), compression="zstd").read()


# Each ending has the pattern with which such a file starts, and what unpacks it.
COMPRESSIONS = {
    ".gz": (rb"\x1f\x8b", gzip.decompress),
    ".bz2": (rb"BZh\d1AY", bz2.decompress),
    ".xz": (rb"\xfd7zXZ", lzma.decompress),
    ".zst": (rb"\x28\xb5\x2f\xfd", _unpack_zstd),
}


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    import chardet  # Only --data needs it.

    try:
        raw = path.read_bytes()
        raw = next((unpack(raw) for start, unpack in COMPRESSIONS.values() if re.match(start, raw)), raw)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"the file cannot be read, or is damaged or cut short: {error}") from error
    found = {"encoding": encoding} if encoding else chardet.detect(raw, max_bytes=len(raw) + 1)
    if not (name := found["encoding"]):
        raise DataError(f"this is not text, but {found['mime_type']}. {ENCODING_FIX}")
    try:
        text = raw.decode(name)
    except (LookupError, UnicodeDecodeError) as error:
        raise DataError(f"cannot decode it: {error}. {ENCODING_FIX}") from error
    if "\0" in text:
        raise DataError("found a NUL character. Remove it.", text.count("\n", 0, text.index("\0")) + 1)
    if not encoding and codecs.lookup(name).name not in ("ascii", "utf-8", "utf-8-sig"):
        start = max(re.match(r"[\0-\x7f]*", text).end() - 15, 0)
        notes.append(f"read as {name}; if {text[start : start + 40]!r} looks wrong, pass --encoding")
    # Python's csv writer doubles the carriage return on Windows, and joining files leaves byte-order marks.
    return re.sub(r"(?:\r{0,2}\n|\r)\ufeff*", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
