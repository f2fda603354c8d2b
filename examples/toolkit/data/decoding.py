"""Turns a file's bytes into text with Unix line ends."""

import codecs
import re

from .records import DataError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
BINARY_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "gzip-compressed",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
ENCODING_FIX = "Save the file as UTF-8, or name its encoding with --encoding."


def decode(raw: bytes, encoding: str | None, notes: list[str]) -> str:
    for signature, kind in BINARY_SIGNATURES.items():
        if raw.startswith(signature):
            raise DataError(f"the file is {kind}. Unpack it, or export it as plain text, JSONL or CSV.")

    encoding = encoding or _evident_encoding(raw)
    if encoding is None:
        try:
            text = raw.decode("utf-8")
        except UnicodeDecodeError as error:
            text = _decode_windows_1252(raw, error, notes)
    else:
        text = _decode_as(raw, encoding)

    text = _with_unix_line_ends(text)
    if "\0" in text:
        raise DataError(
            "found a NUL character. Remove it, or pass the right --encoding.", _line_of(text, "\0")
        )
    # Joining files leaves byte-order marks at the start of lines; DOS tools end a file with Ctrl-Z.
    return re.sub("^\ufeff+", "", text, flags=re.MULTILINE).removesuffix("\x1a")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _line_of(text: str, character: str) -> int:
    return line_at(text, text.index(character))


def _with_unix_line_ends(text: str) -> str:
    # Python's csv writer doubles the carriage return on Windows when the file is opened as text.
    return re.sub(r"\r{1,2}\n|\r", "\n", text)


def _evident_encoding(raw: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    # In UTF-16 without a mark, every ASCII character has a zero byte on the same side.
    even_zeros, odd_zeros = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(odd_zeros - even_zeros) > min(len(raw), 4096) / 4:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return None


def _decode_as(raw: bytes, encoding: str) -> str:
    try:
        return raw.decode(encoding)
    except LookupError as error:
        raise DataError(f"--encoding {encoding} is unknown. Try a name such as cp1251 or gbk.") from error
    except UnicodeDecodeError as error:
        cause = f"byte 0x{raw[error.start]:02x} is not valid {encoding}. {ENCODING_FIX}"
        raise DataError(cause, _line_of_byte(raw, error.start, encoding)) from error


def _line_of_byte(raw: bytes, position: int, encoding: str) -> int:
    return _with_unix_line_ends(raw[:position].decode(encoding)).count("\n") + 1


def _decode_windows_1252(raw: bytes, utf8_error: UnicodeDecodeError, notes: list[str]) -> str:
    """Nearly any bytes decode as Windows-1252, so first rule out the likelier explanations."""
    line = _line_of_byte(raw, utf8_error.start, "utf-8")
    not_utf8 = f"byte 0x{raw[utf8_error.start]:02x} is not valid UTF-8"
    if not raw.decode("utf-8", errors="ignore").isascii():
        raise DataError(f"{not_utf8}, though other characters in the file are. {ENCODING_FIX}", line)

    text = _with_unix_line_ends(raw.decode("cp1252", errors="replace"))
    # Western words never have four accented letters in a row, nor a symbol between two letters; text in
    # Cyrillic, East Asian, Central European or Mac encodings soon does when it is misread.
    if re.search(r"\ufffd|[À-ÿ]{4}|[a-z][ƒˆ‰‹›†‡ŠŒŽŸ¢-¬¯±³¹¼-¾][a-z]", text):
        raise DataError(f"{not_utf8}, and the file does not look like Windows-1252. {ENCODING_FIX}", line)

    word = next(word for word in text.split("\n")[line - 1].split(" ") if not word.isascii())
    notes.append(f"read as Windows-1252; if {word[:40]!r} on line {line} looks wrong, pass --encoding")
    return text
